"""The rule that a trial starts from the program as it is at the call, and loses nothing in silence.

Imports point one way: `values.py` < `text/` < `pickles/` < `snapshot/` < `writes/`. `files/` needs none of them.
"""
