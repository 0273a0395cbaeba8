"""Caches, overloads, context variables and subclasses arrive."""

import csv
import functools
import os
import sqlite3

from runner import run, tell

import parts
import user

parts.settings("a", kind=1).epochs, _ = 50, parts.pid()
parts.PRECISION.set(16)
parts.show.register(int, lambda value: "int")
csv.field_size_limit(7)


class Mine(parts.Base):
    pass


@functools.cache
def rows():
    return [1]


@functools.cache
def database():
    return sqlite3.connect(":memory:")


rows().append(2), database()


def trial(_):
    hidden = [user.epochs(), parts.pid() == os.getpid(), parts.PRECISION.get(), parts.show(1), rows()]
    names = [cls.__name__ for cls in parts.Base.__subclasses__()]
    return [*hidden, bool(database()), names, csv.field_size_limit()]


tell(run(trial, [0, 1]))
