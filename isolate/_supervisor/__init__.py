"""The thread that runs a sweep's attempts."""
