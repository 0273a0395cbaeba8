"""A sweep's record on disk, its logs, and the choice of which recorded results still hold."""
