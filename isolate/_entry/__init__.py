"""What users call: `map`, `imap`, `Pool`, `launch`, the joblib backend and the command line."""
