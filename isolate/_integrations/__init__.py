"""Other tools' ways into a sweep. Each can be deleted, and the rest still works."""
