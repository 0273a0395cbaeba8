"""A module's value cannot be sent, and no trial misses it."""

import sqlite3

from runner import run, tell

import store

store.db = sqlite3.connect(":memory:")
store.lazy()
tell(run(lambda _: store.lazy(), [0]))
