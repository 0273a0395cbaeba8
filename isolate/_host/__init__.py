"""This machine: its cores and memory, its processes, and its installed packages."""
