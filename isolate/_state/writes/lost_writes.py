"""Whether a change that a trial was seen to make to its own copy of a value would have mattered in a loop.

| The trial                                                                    | Outcome    |
| Filled, rebound or advanced what the caller or a later trial reads           | StateError |
| Overwrote a setting, reset something before using it, or filled a cache      | Nothing    |
| Trained a model that the caller uses afterwards                              | A warning  |

The trial tells what changed. The text tells only who reads it, and which line to name.
"""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from isolate._state.pickles.arrays import is_shared
from isolate._state.remarks import Remark
from isolate._state.snapshot.places import MISSING
from isolate._state.text import code, program
from isolate._state.values import SCALARS
from isolate._system import origins
from isolate._workers.wire.changes import Change, Target

from . import stores
from .readers import LENGTH, Read, Readers
from .stores import Write, spelling, words


class Variable(NamedTuple):
    """It holds no value, since a trial may outlive the caller's need of one."""

    target: Target
    name: str  # as the trial knows it
    reads: Sequence[Read]
    is_notebooks: bool = False  # so any later cell may read it


class Watched(NamedTuple):
    variables: list[Variable]
    trial: tuple[CodeType, ...]  # the function, and those that it may call

    def targets(self, is_early: bool) -> tuple[Target, ...]:
        """Only the first few trials pay for a thorough look, and only at what may be read."""
        return tuple(
            each.target._replace(is_thorough=is_early and (bool(each.reads) or each.is_notebooks))
            for each in self.variables
        )

    def remarks(self, changes: Sequence[Change]) -> Iterator[Remark]:
        for change in changes:
            if remark := _Lost(self.variables[change.target], change, self.trial).remark():
                yield remark


class Watcher:
    """Finds what to watch of one function's trials. `is_direct` is whether trials call it, not a wrapper."""

    def __init__(self, fn: Any, functions: Sequence[FunctionType], is_direct: bool) -> None:
        entry = code.underlying(fn)
        owner = fn.__self__ if isinstance(fn, MethodType) else None if isinstance(fn, FunctionType) else fn
        self._entry, self._functions = entry, _without_other_methods(functions, entry)
        self._trial = tuple(each.__code__ for each in self._functions)
        self._readers = Readers(entry, set(self._trial), owner)
        self._main = vars(sys.modules["__main__"]) if program.is_interactive() else {}
        self._is_fillable: dict[Target, bool] = {}
        self._shared = list({each.target: each for each in self._of_functions()}.values())
        if owner is not None:
            reads = self._readers.of("self", owner)
            self._shared.append(Variable(Target("function", is_direct), "self", reads))

    def _of_functions(self) -> Iterator[Variable]:
        for fn in self._functions:
            module, cells = (
                fn.__globals__.get("__name__"),
                dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)),
            )
            stored, closure = code.operands(fn.__code__, "STORE_GLOBAL", "STORE_DEREF"), code.closure(fn)
            for name in sorted(code.names(fn.__code__) | cells.keys()):
                value = closure.get(name, MISSING) if name in cells else fn.__globals__.get(name, MISSING)
                if type(value) is ModuleType and origins.is_users(value.__name__):
                    for part in sorted(code.names(fn.__code__) & vars(value).keys()):
                        if _may_change(held := vars(value)[part]) or part in code.operands(
                            fn.__code__, "STORE_ATTR"
                        ):
                            yield self._variable(Target("module", (value.__name__, part)), part, held)
                elif name in stored or _may_change(value):
                    key = (id(cells[name]), name) if name in cells else (module, name)
                    yield self._variable(Target("cell" if name in cells else "module", key), name, value)

    def _variable(self, target: Target, name: str, value: Any) -> Variable:
        self._is_fillable[target] = type(value) in (list, set) or (
            type(value).__name__ == "ndarray" and not is_shared(value)
        )
        is_global = target.holder == "module" and target.key[0] == "__main__"
        is_notebooks = bool(self._main) and (is_global or any(value is each for each in self._main.values()))
        return Variable(
            target,
            name,
            self._readers.of(name, value),
            is_notebooks and (is_global or type(value) not in SCALARS),
        )

    def for_call(self, args: Sequence[Any], kwargs: Mapping[str, Any], fixed: Mapping[str, Any]) -> Watched:
        names = self._entry.__code__.co_varnames[: self._entry.__code__.co_argcount] if self._entry else ()
        names = names[names[:1] == ("self",) :]
        given = [
            (Target("args", at), names[at] if names[at:] else "", value) for at, value in enumerate(args)
        ]
        given += [(Target("kwargs", name), name, value) for name, value in {**fixed, **kwargs}.items()]
        own = (self._variable(*each) for each in given if _may_change(each[2]))
        # Nobody else has a point's values, unless the caller reads them.
        kept = [each for each in own if each.reads or each.is_notebooks or each.target.key in fixed]
        return Watched([*self._shared, *kept], self._trial)

    def plain_changes(self, watched: Watched) -> list[Change]:
        """Return those that every trial is sure to make, by a statement of its function's own body."""
        node = program.definition(self._entry.__code__)[1] if self._entry and watched.variables else None
        numbers = {each.name: number for number, each in enumerate(watched.variables)}
        local = (
            set(self._entry.__code__.co_varnames[self._entry.__code__.co_argcount :])
            if self._entry
            else set()
        )
        found = []
        for statement in node.body if isinstance(node, ast.FunctionDef) else ():
            if isinstance(statement, (ast.Return, ast.If, ast.Try)):
                break
            for write in (
                stores.of(statement) if isinstance(statement, (ast.Assign, ast.AugAssign, ast.Expr)) else ()
            ):
                number = numbers.get(write.spelling)
                if number is not None and write.holder and write.variable not in local and not write.resets:
                    if self._is_fillable.get(watched.variables[number].target):
                        found.append(Change(number, (), "filled"))
        return found


def _may_change(value: Any) -> bool:
    if issubclass(type(value), type):
        return origins.is_own(value.__module__)
    return (
        type(value) not in SCALARS
        and value is not MISSING
        and not issubclass(type(value), (FunctionType, ModuleType))
    )


def _without_other_methods(
    functions: Sequence[FunctionType], first: FunctionType | None
) -> list[FunctionType]:
    """Leave out those methods of an objective's class that only the caller uses, such as a callback."""
    owner = first.__qualname__.rpartition(".")[0] if first else ""
    if not owner or owner.endswith(">"):  # a function, not a class
        return list(functions)
    siblings = [fn for fn in functions if fn is not first and fn.__qualname__ == f"{owner}.{fn.__name__}"]
    names = {name for fn in functions for name in code.names(fn.__code__)}
    return [fn for fn in functions if fn not in siblings or fn.__name__ in names]


class _Lost:
    """One change, beside what the trial's text does with the same name."""

    def __init__(self, variable: Variable, change: Change, trial: Sequence[CodeType]) -> None:
        self._variable, self._how, self._trial = variable, change.how, trial
        self._path = tuple(step for step in change.path if step not in ("__self__", "func"))
        self._words = [variable.name, *(step for step in self._path if isinstance(step, str))]
        self._writes: list[tuple[str, Write]] = []  # each after its place
        # What the trial uses for more than storing or printing: attributes and keys, and what it uses as a whole.
        self._used_steps: set[Any] = set()
        self._used_wholes: set[Any] = set()
        for part in trial:
            if part.co_name != "__init__" and not set(self._words[-2:]).isdisjoint(_mentioned(part)):
                self._read(part)

    def _read(self, part: CodeType) -> None:
        text, node = program.definition(part)
        own = set(part.co_varnames[part.co_argcount + part.co_kwonlyargcount :]) | set(
            part.co_cellvars
        ) - set(part.co_varnames)
        for write in stores.of(node) if node else ():
            last = words(write.target)[-1]
            is_on_holder = write.target is write.holder and last in self._words[-2:]
            if (last == self._words[-1] or is_on_holder) and not (
                write.variable in own and write.spelling == write.variable
            ):
                self._writes.append((f"{text.place(write.target)}: {part.co_name}()", write))
        for used in stores.used(node) if node else ():
            if not (words(used)[0] in own and len(words(used)) == 1):
                self._used_steps.update(words(used)[1:])
                self._used_wholes.add(words(used)[-1])

    def remark(self) -> Remark | None:
        reads, shown = [read for read in self._variable.reads if not read.follows_training], self._shown()
        if self._how == "trained":
            text = (
                f"Each trial trains its own copy of `{shown}`, so the caller goes on with it as it was. Fix: if you "
                "need the trained one, return it or save it."
            )
            return (
                Remark(self._names(), text, is_error=False)
                if self._are_exact(reads) or self._are_whole(reads)
                else None
            )
        if self._how.startswith("drawn"):
            text = (
                f"{self._place()} draws from the random generator in `{shown}`. Every trial gets a copy in the same "
                "state, so they all draw the same numbers. Fix: create or seed it inside the function."
            )
            return (
                None if _seeds_a_generator(self._trial) else Remark(self._names(), text, self._how == "drawn")
            )
        if not self._matters():
            return None
        instead = ", or use trial.set_user_attr" if "optuna" in sys.modules else ""
        text = (
            f"{self._place()} changes `{shown}`, but each trial has its own copy, so neither the caller nor later "
            f"trials see the change. Fix: have the function return what it found{instead}, and compare or collect "
            "it in the caller."
        )
        return Remark(self._names(), text, is_error=True)

    def _matters(self) -> bool:
        mine = [write for _, write in self._writes]
        kinds, resets = {write.kind for write in mine}, any(write.resets for write in mine)
        reads = [read for read in self._variable.reads if not (resets and read.follows_rerun)]
        is_part = len(self._words) > 1
        is_used = self._words[-1] in (self._used_steps if is_part else self._used_steps | self._used_wholes)
        # What the trial goes on to use is a setting. Anything else can only be meant for others.
        is_setting = is_used or (is_part and self._words[-2] in self._used_wholes)
        if "shuffles" in kinds:
            return False  # a later trial would shuffle it again
        if self._how == "advanced" or (is_setting and not resets and "accumulates" in kinds):
            return True
        if self._are_exact(reads):
            is_objectives = self._variable.target.holder == "function"  # whose callback reads it
            return is_objectives or not (self._how in ("set", "added") and self._path and is_setting)
        if not (self._are_whole(reads) or self._variable.is_notebooks):
            return False
        if "caches" in kinds or (resets and is_used):
            return False
        if self._how == "filled":
            return True
        if self._how == "added to an empty one" and not mine:  # a helper did it, under another name
            return not any(write.kind == "caches" for part in self._trial for write in _writes_in(part))
        return not is_setting and self._used_steps.isdisjoint(self._words[-2:])

    def _are_exact(self, reads: Sequence[Read]) -> list[Read]:
        return [read for read in reads if read.steps[: len(self._path)] == self._path]

    def _are_whole(self, reads: Sequence[Read]) -> list[Read]:
        count = (*self._path[:-1], *LENGTH) if self._how.startswith("added") else None
        return [read for read in reads if read.steps in (self._path[: len(read.steps)], count)]

    def _shown(self) -> str:
        if self._variable.target.holder in ("args", "function") and self._variable.reads and not self._path:
            return self._variable.reads[0].name
        is_argument = self._variable.target.holder == "args" and self._variable.reads
        if self._writes and not is_argument:
            return self._writes[0][1].spelling
        return self._variable.reads[0].name if is_argument else self._variable.name

    def _names(self) -> tuple[str, ...]:
        """Return all that a user may call it in `may_differ=`, the likeliest first."""
        target = self._variable.target
        dotted = [".".join(target.key), target.key[0]] if target.holder == "module" else []
        aliases = [read.name for read in self._variable.reads]
        return self._shown(), *self._words, ".".join(self._words), *dotted, *aliases

    def _place(self) -> str:
        if self._writes:
            return self._writes[0][0]
        for part in self._trial:
            if self._variable.name in _mentioned(part):
                text, node = program.definition(part)
                uses = (
                    each for each in program.nodes(node) if getattr(each, "id", "") == self._variable.name
                )
                return f"{text.place(next(uses, node) if node else None)}: {part.co_name}()"
        return "The function"


@functools.lru_cache(maxsize=4096)
def _mentioned(part: CodeType) -> frozenset[Any]:
    texts = (text for inner in code.nested(part) for text in inner.co_consts if type(text) is str)
    return code.variables(part).union(texts)


def _writes_in(part: CodeType) -> list[Write]:
    node = program.definition(part)[1]
    return stores.of(node) if node else []


def _seeds_a_generator(trial: Sequence[CodeType]) -> bool:
    """Tell whether the trial seeds something that it was given, as in `rng.seed(n)` or `env.reset(seed=n)`."""
    for part in trial:
        node = program.definition(part)[1]
        for call in program.nodes(node) if node and part.co_name != "__init__" else ():
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and spelling(call.func):
                given = [call.func.attr, *(str(keyword.arg) for keyword in call.keywords)]
                root = words(call.func)[0]
                is_library = root in sys.modules or isinstance(
                    vars(sys.modules["__main__"]).get(root), ModuleType
                )
                if not is_library and any(
                    "seed" in word or word.endswith(("set_state", "setstate")) for word in given
                ):
                    return True
    return False
