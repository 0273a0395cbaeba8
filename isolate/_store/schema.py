"""The store's tables. docs/formats.md describes them."""

from __future__ import annotations

import sqlite3

FORMAT = 4
# Each kind keeps its own number, so that an older isolate says "newer" and not "another program's".
RECORD_ID = 0x69736F72  # "isor"
RESUME_FILE_ID = 0x69736F6C  # "isol"
TABLES = {
    "sweeps": """(
        number INTEGER PRIMARY KEY, name TEXT NOT NULL, host TEXT NOT NULL, pid INTEGER NOT NULL,
        total INTEGER, began REAL NOT NULL, written REAL NOT NULL, state TEXT NOT NULL, goal TEXT
    )""",
    "trials": """(
        id INTEGER PRIMARY KEY, point TEXT NOT NULL, repeat INTEGER NOT NULL, version INTEGER NOT NULL,
        folder TEXT UNIQUE COLLATE NOCASE, params TEXT NOT NULL, exact TEXT NOT NULL,
        sweep INTEGER NOT NULL, position INTEGER NOT NULL, given TEXT, seen TEXT,
        state TEXT NOT NULL, was TEXT, pruned INTEGER NOT NULL, outdated INTEGER NOT NULL, seed INTEGER,
        output_folder TEXT, value TEXT NOT NULL, metrics TEXT NOT NULL, error TEXT NOT NULL,
        attempts TEXT NOT NULL, facts TEXT NOT NULL, UNIQUE (point, repeat, version)
    )""",
    "reports": """(
        trial INTEGER NOT NULL, number INTEGER NOT NULL, report TEXT NOT NULL, PRIMARY KEY (trial, number)
    ) WITHOUT ROWID""",
    "pieces": """(
        trial INTEGER NOT NULL, part INTEGER NOT NULL, position INTEGER NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (trial, part, position)
    )""",
    "parameters": "(digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
    "inputs": "(digest TEXT PRIMARY KEY, inputs TEXT NOT NULL)",
    "outputs": "(name TEXT PRIMARY KEY, until REAL NOT NULL, seen TEXT)",
}


def create_missing(db: sqlite3.Connection) -> None:
    for name, columns in TABLES.items():
        db.execute(f"CREATE TABLE IF NOT EXISTS {name} {columns}")
    db.execute(f"PRAGMA user_version = {FORMAT}")
