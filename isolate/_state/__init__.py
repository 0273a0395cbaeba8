"""The rule that a trial starts from the program as it is at the call, and loses nothing in silence."""
