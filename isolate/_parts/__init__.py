"""Plain parts that every layer above may use."""
