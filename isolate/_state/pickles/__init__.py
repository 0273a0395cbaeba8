"""Functions and values as bytes, on their way to a worker and back."""
