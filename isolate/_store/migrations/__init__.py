"""All that knows how earlier releases stored results. A migrated row has no inputs until a sweep adopts it."""

from __future__ import annotations

import sqlite3

from isolate._store import schema

from . import record, resume_file
from .record import has_old_writer

__all__ = ["has_old_writer", "migrate"]


def migrate(db: sqlite3.Connection) -> None:
    """In one transaction, so that a kill or a full disk leaves the old file whole."""
    is_record = db.execute("PRAGMA application_id").fetchone()[0] == schema.RECORD_ID
    source = record if is_record else resume_file
    with db:
        db.execute("BEGIN IMMEDIATE")
        if db.execute("PRAGMA user_version").fetchone()[0] == 3:
            db.execute("ALTER TABLE sweeps ADD COLUMN goal TEXT")
            return schema.create_missing(db)
        for table in source.REPLACED:
            db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
        schema.create_missing(db)
        source.copy_rows(db)
        for table in source.REPLACED:
            db.execute(f"DROP TABLE old_{table}")
