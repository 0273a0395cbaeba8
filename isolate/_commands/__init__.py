"""Programs as trials: filling in a command, finding and reading its script, and running it."""
