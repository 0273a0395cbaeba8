"""The supervisor: one thread that runs a sweep's attempts. Only its loop does any I/O."""
