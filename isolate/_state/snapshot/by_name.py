"""Globals of the script that a function may look up by a string, where pickling does not see them."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

from isolate._state.pickles.functions import is_the_scripts
from isolate._state.text import code, program

_ANY = {"globals", "eval", "exec"}
_LOADERS = {"load", "loads", "read_pickle", "load_from_checkpoint"}
_FINDERS = {"instantiate", "get_class", "get_method", "get_object", "locate", "import_module", "resolve_name"}
_SHELLS = re.compile(r"In|Out|exit|quit|get_ipython|open|_+|_i+|_i?\d+|_[iod]h|__\w+__")


def may_want_any(functions: Sequence[FunctionType]) -> bool:
    for part in (fn.__code__ for fn in functions if is_the_scripts(fn)):
        used = code.names(part)
        if (used & _ANY and code.global_names(part) & _ANY) or {"modules", "__name__"} <= used:
            return True
    return any(_looks_into_the_script(fn.__code__) for fn in functions)


def _looks_into_the_script(body: CodeType) -> bool:
    """Tell `sys.modules["__main__"]`, and `getattr(__main__, name)` in any module."""
    used = code.names(body)
    if "modules" in used and any("__main__" in inner.co_consts for inner in code.nested(body)):
        return True
    return "__main__" in used and not used.isdisjoint(("getattr", "hasattr", "vars", "__dict__"))


def wanted(functions: Sequence[FunctionType], classes: Sequence[type]) -> tuple[dict[str, Any], set[str]]:
    """Return those globals, and which of them need loading only if `__main__` is asked for them."""
    main = {
        name: value for name, value in vars(sys.modules["__main__"]).items() if not _SHELLS.fullmatch(name)
    }
    names = {name for fn in functions for name in code.names(fn.__code__)}
    scripts = [fn.__code__ for fn in functions if is_the_scripts(fn)]
    if may_want_any(functions):
        return main, set()
    texts = [text for part in scripts for inner in code.nested(part) for text in inner.co_consts]
    texts = [text for text in texts if isinstance(text, str) and "~" in text]  # a model's formula
    for cls in [cls for cls in classes if cls.__module__ == "__main__"]:
        texts += [text for text in vars(cls).get("__annotations__", {}).values() if isinstance(text, str)]
    found = {word for text in texts for word in re.findall(r"\w+", text)}
    found = {word for word in found if isinstance(main.get(word), (type, FunctionType, type(sys)))}
    if names & {"query", "eval"}:  # pandas reads `@name` in an expression, which may come as a point
        nodes = (node for text in program.texts() if "@" in text.source for node in program.nodes(text.tree))
        strings = (n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str))
        found.update(word for text in strings for word in re.findall(r"(?<!\w)@(\w+)", text))
    if "__main__" in names:
        found |= names
    classes_here = {
        n for n, value in main.items() if isinstance(value, type) and value.__module__ == "__main__"
    }
    found |= classes_here if "__subclasses__" in names else set()
    late = classes_here if names & _LOADERS else set()  # a saved object may be of one of them
    if names & _FINDERS:  # a config names them, as in `_target_: __main__.Wide`
        late |= classes_here | {name for name, value in main.items() if is_the_scripts(value)}
    return {name: value for name, value in main.items() if name in found | late}, late - found
