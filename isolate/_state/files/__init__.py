"""The files that a trial opens: seeing them, and keeping two trials from overwriting one."""
