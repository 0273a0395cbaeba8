"""What a recorded result depends on: its point, its code, its values and its files."""
