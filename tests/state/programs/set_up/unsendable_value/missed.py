"""A module's value cannot be sent, and trials read it."""

import sqlite3

from runner import run

import store

store.db = sqlite3.connect(":memory:")
store.lazy()
run(lambda _: bool(store.db), [0, 1])
