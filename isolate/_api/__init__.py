"""What users call: `map`, `imap`, `Pool`, `launch` and `debug`."""
