"""Getting the user's code, data and state to a worker, and values back."""
