"""State that the standard library keeps out of sight: a function's cache, its overloads, a context variable."""

from __future__ import annotations

import contextvars
import functools
import gc
import re
from collections.abc import Callable
from typing import Any

from .functions import is_the_scripts

CACHED: Any = type(functools.lru_cache(len))
Calls = list[tuple[tuple[Any, ...], dict[str, Any], Any]]  # arguments, keywords and the result


# A cache of such a function holds a device, a rank or a pid. No import shows that, so here the words decide.
_PROCESS = re.compile(
    r"(?i)cuda|gpu|nvml|nvidia-smi|device|accelerator|strategy|(?<![a-z])(?:rank|pid|node|current)(?![a-z])|getp?pid"
    r"|world_size|process_(?:index|count)|is_main|is_master|hostname|uname|cpu_count|affinity|num_threads|default_backend"
)


def asks_its_process(cached: Any) -> bool:
    code = getattr(cached.__wrapped__, "__code__", None)
    texts = (text for text in code.co_consts if isinstance(text, str) and text.isupper()) if code else ()
    return any(map(_PROCESS.search, (*(code.co_names if code else ()), *texts)))


def cached_calls(cached: Any) -> Calls:
    """Return what `functools.lru_cache` holds, without calling it. Only the collector can see that."""
    if not cached.cache_info().currsize or cached.cache_parameters()["typed"]:
        return []
    calls = []
    for key, result in _held_by(cached):
        parts = key if type(key) is tuple else (key,)
        mark = next((at for at, part in enumerate(parts) if part is _keywords_mark()), len(parts))
        calls.append(
            (parts[:mark], dict(zip(parts[mark + 1 :: 2], parts[mark + 2 :: 2], strict=True)), result)
        )
    return calls


def _held_by(cached: Any) -> list[tuple[Any, Any]]:
    parts = gc.get_referents(cached)
    table = [part for part in parts if type(part) is dict and part is not vars(cached)][-1]
    if cached.cache_parameters()["maxsize"] is None:
        return list(table.items())
    link = type(next(iter(table.values())))  # each shows as its key, its result and its type
    return [(parts[at - 2], parts[at - 1]) for at, part in enumerate(parts) if part is link][: len(table)]


@functools.cache
def _keywords_mark() -> object:
    (probe := functools.cache(lambda name: None))(name=0)
    return _held_by(probe)[0][0][0]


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
        return ["__cache__"] if value.cache_info().currsize and not asks_its_process(value) else []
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
