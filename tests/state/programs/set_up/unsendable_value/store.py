import sqlite3
import threading

db, _lazy, lock = None, None, threading.Lock()


def lazy():
    global _lazy
    if _lazy is None:
        _lazy = sqlite3.connect(":memory:")
    with lock:
        return _lazy.execute("select 1").fetchone()[0]
