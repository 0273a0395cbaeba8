"""The loop that runs a sweep, and those who listen to it."""
