"""State that the standard library keeps out of sight: a function's cache, its overloads, a context variable."""

from __future__ import annotations

import contextvars
import functools
import gc
from collections.abc import Callable
from typing import Any

from .._host.origins import PROCESS
from .functions import is_the_scripts

CACHED: Any = type(functools.lru_cache(len))
Calls = list[tuple[tuple[Any, ...], dict[str, Any], Any]]  # arguments, keywords and the result


def asks_its_process(cached: Any) -> bool:
    """The cache of such a function holds a device, a rank or a pid."""
    code = cached.__wrapped__.__code__
    texts = (text for text in code.co_consts if isinstance(text, str) and text.isupper())
    return any(map(PROCESS.search, (*code.co_names, *texts)))


def cached_calls(cached: Any) -> Calls:
    """Return what `functools.lru_cache` holds. Only the collector can see its keys."""
    if not cached.cache_info().currsize or cached.cache_parameters()["typed"]:
        return []
    tables = [part for part in gc.get_referents(cached) if type(part) is dict and part is not vars(cached)]
    calls = []
    for key in list(tables[-1]) if tables else ():
        parts = key if type(key) is tuple else (key,)
        mark = next((at for at, part in enumerate(parts) if type(part) is object), len(parts))
        args, kwargs = parts[:mark], dict(zip(parts[mark + 1 :: 2], parts[mark + 2 :: 2], strict=False))
        calls.append((args, kwargs, cached(*args, **kwargs)))
    return calls


def cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    """Return the function with a cache that `fill` can put results in."""
    given: list[Any] = []
    relay = functools.wraps(function)(
        lambda *args, **kwargs: given.pop() if given else function(*args, **kwargs)
    )
    cached = functools.lru_cache(**parameters)(relay)
    vars(cached).update(__wrapped__=function, __given__=given)
    return cached


def fill(cached: Any, calls: Calls) -> Any:
    cached.cache_clear()
    for args, kwargs, result in calls:
        cached.__given__[:] = [result]
        cached(*args, **kwargs)
    cached.__given__.clear()
    return cached


def steps(value: Any) -> list[str]:
    """Return the names under which `read` and `write` get at this object's hidden state."""
    if type(value) is CACHED:
        return ["__cache__"] if value.cache_info().currsize else []
    if type(value) is contextvars.ContextVar:
        return ["__context__"] if value in contextvars.copy_context() else []
    return ["__overloads__"] if callable(value) and read(value, "__overloads__") else []


def read(holder: Any, step: str) -> Any:
    if step == "__cache__":
        return cached_calls(holder)
    if step == "__context__":
        return holder.get(None)
    is_dispatcher = getattr(holder, "__globals__", None) is vars(functools) and hasattr(holder, "registry")
    return {kind: fn for kind, fn in holder.registry.items() if is_the_scripts(fn)} if is_dispatcher else {}


def write(holder: Any, step: str, value: Any) -> Any:
    """Return the holder, or what takes its place."""
    if step == "__cache__":
        return fill(cache(holder.__wrapped__, holder.cache_parameters()), value)
    if step == "__context__":
        holder.set(value)
    else:
        for kind, implementation in value.items():
            holder.register(kind, implementation)
    return holder


STEPS = ("__cache__", "__context__", "__overloads__")
