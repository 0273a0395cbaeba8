"""Reading the user's source and bytecode. That says where to look and which line to name, and runs nothing."""
