"""The caller's modules and settings: written down at the call, and applied in a worker."""
