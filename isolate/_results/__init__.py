"""What a sweep gives back, and its table and plot."""
