"""Decisions, made with no I/O and no clock."""
