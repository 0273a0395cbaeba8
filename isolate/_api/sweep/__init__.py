"""The caller's thread: the one object that entry points talk to. Seeding and resuming happen behind it."""
