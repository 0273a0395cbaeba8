"""What the supervisor needs of a machine: list GPUs; start, message, inspect and kill a worker."""
