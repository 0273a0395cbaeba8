import contextvars
import functools
import os
import types

PRECISION = contextvars.ContextVar("precision", default=32)


@functools.lru_cache
def settings(name, *, kind=0):
    return types.SimpleNamespace(epochs=1)


@functools.cache
def pid():
    return os.getpid()


@functools.singledispatch
def show(value):
    return "object"


class Base:
    pass
