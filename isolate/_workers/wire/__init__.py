"""What travels between processes, and the channel that carries it."""
