"""The supervisor: one thread that runs a sweep's attempts. Its scheduler and attempts do no I/O."""
