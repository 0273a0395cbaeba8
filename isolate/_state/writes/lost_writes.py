"""Whether a change that a trial was seen to make to its own copy of a value would have mattered in a loop.

| The trial                                                                    | Outcome    |
| Filled, rebound or advanced what the caller or a later trial reads           | StateError |
| Overwrote a setting, reset something before using it, or filled a cache      | Nothing    |
| Trained a model that the caller uses afterwards                              | A warning  |

The trial tells what changed (`watching.py`). The text tells only who reads it (`readers.py`), how the trial
stores to it (`stores.py`), and which line to name.

A change has a path from its variable, and its words are the variable's name and the names on that path. For a
change to `log["best"]`, a read of `log["best"]` or of something in it is exact, and a read of all of `log` is
enclosing. A setting is what the trial itself goes on to use. A place is a file, a line and a function.
"""

from __future__ import annotations

import ast
import functools
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from isolate._state.pickles.arrays import is_shared
from isolate._state.remarks import Remark
from isolate._state.text import code, program
from isolate._state.values import MISSING, SCALARS
from isolate._system import origins
from isolate._workers.wire.changes import Change, Target

from . import stores
from .readers import LENGTH, LaterRead, Readers
from .stores import Write, spelling, words


class Variable(NamedTuple):
    """It holds no value, since a trial may outlive the caller's need of one."""

    target: Target
    name: str  # as the trial knows it
    reads: Sequence[LaterRead]
    is_in_notebook: bool = False  # among its globals, so any later cell may read it


class WatchedValues(NamedTuple):
    """What one trial watches. A `Change` names its variable by the position here."""

    variables: list[Variable]
    trial: tuple[CodeType, ...]  # the function, and those that it may call

    def targets(self, is_early: bool) -> tuple[Target, ...]:
        """Only the first few trials pay for a thorough look, and only at what may be read."""
        return tuple(
            each.target._replace(is_thorough=is_early and (bool(each.reads) or each.is_in_notebook))
            for each in self.variables
        )

    def remarks(self, changes: Sequence[Change]) -> Iterator[Remark]:
        for change in changes:
            if remark := _Lost(self.variables[change.target], change, self.trial).remark():
                yield remark


class Watcher:
    """Finds what to watch of one function's trials. `is_direct` is whether trials call it, not a wrapper."""

    def __init__(self, fn: Any, functions: Sequence[FunctionType], is_direct: bool) -> None:
        self._entry = code.underlying(fn)
        functions = _without_other_methods(functions, self._entry)
        self._trial = tuple(each.__code__ for each in functions)
        owner = _owner(fn)
        self._readers = Readers(self._entry, set(self._trial), owner)
        self._notebook = vars(sys.modules["__main__"]) if program.is_interactive() else {}
        self._is_fillable: dict[Target, bool] = {}
        by_target = {each.target: each for function in functions for each in self._variables_of(function)}
        self._shared = list(by_target.values())  # by all trials
        if owner is not None:
            target = Target("function", is_wrapped=not is_direct)
            self._shared.append(Variable(target, "self", self._readers.of("self", owner)))

    def for_call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], fixed: Mapping[str, Any]
    ) -> WatchedValues:
        variables = list(self._shared)
        for target, name, value in self._arguments(args, {**fixed, **kwargs}):
            if _may_change(value):
                variable = self._variable(target, name, value)
                is_fixed = target.holder == "kwargs" and name in fixed
                # Nobody else has a point's values, unless the caller reads them.
                if is_fixed or variable.reads or variable.is_in_notebook:
                    variables.append(variable)
        return WatchedValues(variables, self._trial)

    def plain_changes(self, watched: WatchedValues) -> list[Change]:
        """Return those that every trial is sure to make: by a statement of its function, which no other can undo."""
        if not self._entry or not watched.variables:
            return []
        body = self._entry.__code__
        numbers = {each.name: number for number, each in enumerate(watched.variables)}
        local = body.co_varnames[body.co_argcount :]
        found = []
        writes = Counter(write.spelling for write in _writes_in(body))
        for write in _unconditional_writes(body):
            number = numbers.get(write.spelling)
            if number is None or not write.holder or write.variable in local or write.resets:
                continue
            if writes[write.spelling] == 1 and self._is_fillable.get(watched.variables[number].target):
                found.append(Change(number, (), "filled"))
        return found

    def _arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[Target, str, Any]]:
        names = self._entry.__code__.co_varnames[: self._entry.__code__.co_argcount] if self._entry else ()
        if names[:1] == ("self",):
            names = names[1:]
        for position, value in enumerate(args):
            yield Target("args", position=position), names[position] if position < len(names) else "", value
        for name, value in kwargs.items():
            yield Target("kwargs", name), name, value

    def _variables_of(self, fn: FunctionType) -> Iterator[Variable]:
        """Yield the globals and the closure's variables that the function assigns, or whose values may change."""
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        closure = code.closure(fn)
        assigned = code.operands(fn.__code__, "STORE_GLOBAL", "STORE_DEREF")
        for name in sorted(code.names(fn.__code__) | cells.keys()):
            value = (closure if name in cells else fn.__globals__).get(name, MISSING)
            if type(value) is ModuleType and origins.is_users(value.__name__):
                yield from self._variables_in(value, fn.__code__)
            elif name in assigned or _may_change(value):
                if name in cells:
                    target = Target("cell", name, cell=id(cells[name]))
                else:
                    target = Target("module", name, module=fn.__globals__.get("__name__", ""))
                yield self._variable(target, name, value)

    def _variables_in(self, module: ModuleType, body: CodeType) -> Iterator[Variable]:
        """Yield those that the code gets at through one of the user's modules, as in `config.scores`."""
        for name in sorted(code.names(body) & vars(module).keys()):
            value = vars(module)[name]
            if _may_change(value) or name in code.operands(body, "STORE_ATTR"):
                yield self._variable(Target("module", name, module=module.__name__), name, value)

    def _variable(self, target: Target, name: str, value: Any) -> Variable:
        is_private_array = type(value).__name__ == "ndarray" and not is_shared(value)
        self._is_fillable[target] = type(value) in (list, set) or is_private_array
        return Variable(target, name, self._readers.of(name, value), self._is_in_notebook(target, value))

    def _is_in_notebook(self, target: Target, value: Any) -> bool:
        if not self._notebook:
            return False
        if target.module == "__main__":
            return True
        return type(value) not in SCALARS and any(value is each for each in self._notebook.values())


def _owner(fn: Any) -> Any:
    """Return the object whose method the function is, or the callable object itself."""
    if isinstance(fn, MethodType):
        return fn.__self__
    return None if isinstance(fn, FunctionType) else fn


def _unconditional_writes(body: CodeType) -> Iterator[Write]:
    _, node = program.definition(body)
    if not isinstance(node, ast.FunctionDef):
        return
    for statement in node.body:
        if isinstance(statement, (ast.Return, ast.If, ast.Try)):
            return
        if isinstance(statement, (ast.Assign, ast.AugAssign, ast.Expr)):
            yield from stores.of(statement)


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
        self._variable = variable
        self._how = change.how
        self._trial = trial
        self._path = tuple(step for step in change.path if step not in ("__self__", "func"))
        self._words = [variable.name, *(step for step in self._path if isinstance(step, str))]
        self._writes: list[Write] = []  # that may have made the change
        self._place_of_write = ""  # of the first
        # What the trial uses for more than storing or printing. Using `a.b.c` uses the steps b and c, and all of c.
        self._used_steps: set[Any] = set()
        self._used_entirely: set[Any] = set()
        for body in trial:
            if not _mentioned(body).isdisjoint(self._words[-2:]):
                self._read(body)

    def remark(self) -> Remark | None:
        if self._how == "trained":
            return self._on_training()
        if self._how in ("drawn", "drawn by a library"):
            return self._on_drawing()
        return self._on_writing()

    def _read(self, body: CodeType) -> None:
        text, node = program.definition(body)
        if not node:
            return
        local = _local_variables(body)
        # What a constructor does with its own variables concerns a new object, which no other trial has.
        new = {*body.co_varnames, *body.co_cellvars} if body.co_name == "__init__" else set()
        for write in stores.of(node):
            is_to_local = write.variable in local and write.spelling == write.variable
            if self._may_be_made_by(write) and not is_to_local and write.variable not in new:
                if not self._writes:
                    self._place_of_write = f"{text.place(write.target)}: {body.co_name}()"
                self._writes.append(write)
        for used in stores.used(node):
            variable, *steps = words(used)
            if variable not in new and (steps or variable not in local):
                self._used_steps.update(steps)
                self._used_entirely.add(steps[-1] if steps else variable)

    def _may_be_made_by(self, write: Write) -> bool:
        last = words(write.target)[-1]
        if write.target is write.holder:  # any part of it may change
            return last in self._words[-2:]
        return bool(last == self._words[-1])

    def _on_training(self) -> Remark | None:
        reads = [read for read in self._variable.reads if not read.follows_training]
        if not self._any_is_exact(reads) and not self._any_encloses(reads):
            return None
        text = (
            f"Each trial trains its own copy of `{self._shown()}`, so the caller goes on with it as it was. Fix: "
            "if you need the trained one, return it or save it."
        )
        return Remark(self._names(), text, is_error=False)

    def _on_drawing(self) -> Remark | None:
        if _seeds_a_generator(self._trial):
            return None
        text = (
            f"{self._place()} draws from the random generator in `{self._shown()}`. Every trial gets a copy in the "
            "same state, so they all draw the same numbers. Fix: create or seed it inside the function."
        )
        return Remark(self._names(), text, is_error=self._how == "drawn")

    def _on_writing(self) -> Remark | None:
        if not self._matters():
            return None
        instead = ", or use trial.set_user_attr" if "optuna" in sys.modules else ""
        text = (
            f"{self._place()} changes `{self._shown()}`, but each trial has its own copy, so neither the caller nor "
            f"later trials see the change. Fix: have the function return what it found{instead}, and compare or "
            "collect it in the caller."
        )
        return Remark(self._names(), text, is_error=True)

    def _matters(self) -> bool:
        if self._has_write("shuffles"):
            return False  # a later trial would shuffle it again
        resets = any(write.resets for write in self._writes)
        if self._how == "advanced" or (self._is_setting() and self._has_write("accumulates") and not resets):
            return True  # a later trial would go on from it
        reads = [read for read in self._variable.reads if not (resets and read.follows_rerun)]
        if self._any_is_exact(reads):
            return self._matters_to_exact_read()
        if self._any_encloses(reads) or self._variable.is_in_notebook:
            return self._matters_to_enclosing_read(resets)
        return False

    def _matters_to_exact_read(self) -> bool:
        if self._variable.target.holder == "function":  # an objective, whose callback reads it
            return True
        overwrites_setting = self._how in ("set", "added") and bool(self._path) and self._is_setting()
        return not overwrites_setting

    def _matters_to_enclosing_read(self, resets: bool) -> bool:
        if self._has_write("caches") or (resets and self._is_used()):
            return False
        if self._how == "filled":
            return True
        if self._how == "added to an empty one" and not self._writes:  # a helper did it, under another name
            return not any(write.kind == "caches" for body in self._trial for write in _writes_in(body))
        return not self._is_setting() and self._used_steps.isdisjoint(self._words[-2:])

    def _has_write(self, kind: stores.Kind) -> bool:
        return any(write.kind == kind for write in self._writes)

    def _is_used(self) -> bool:
        """Tell whether the trial uses the very thing that changed."""
        last = self._words[-1]
        return last in self._used_steps or (len(self._words) == 1 and last in self._used_entirely)

    def _is_setting(self) -> bool:
        """The trial uses it, or all of what holds it. Anything else can only be meant for others."""
        return self._is_used() or (len(self._words) > 1 and self._words[-2] in self._used_entirely)

    def _any_is_exact(self, reads: Sequence[LaterRead]) -> bool:
        return any(read.steps[: len(self._path)] == self._path for read in reads)

    def _any_encloses(self, reads: Sequence[LaterRead]) -> bool:
        """Counting a container's items also shows that one was added."""
        counting = (*self._path[:-1], *LENGTH) if self._how.startswith("added") else None
        return any(read.steps in (self._path[: len(read.steps)], counting) for read in reads)

    def _shown(self) -> str:
        """Return the name for messages: the caller's for what it passed, or else the trial's."""
        holder, reads = self._variable.target.holder, self._variable.reads
        if reads and (holder == "args" or (holder == "function" and not self._path)):
            return reads[0].name
        return self._writes[0].spelling if self._writes else self._variable.name

    def _names(self) -> tuple[str, ...]:
        """Return all that a user may call it in `may_differ=`, the likeliest first."""
        target = self._variable.target
        by_module = [f"{target.module}.{target.name}", target.module] if target.holder == "module" else []
        aliases = [read.name for read in self._variable.reads]
        return self._shown(), *self._words, ".".join(self._words), *by_module, *aliases

    def _place(self) -> str:
        if self._writes:
            return self._place_of_write
        name = self._variable.name
        for body in self._trial:
            if name in _mentioned(body):
                text, node = program.definition(body)
                uses = (each for each in program.nodes(node) if getattr(each, "id", "") == name)
                return f"{text.place(next(uses, node) if node else None)}: {body.co_name}()"
        return "The function"


def _local_variables(body: CodeType) -> set[str]:
    """Return the function's own variables, less its arguments."""
    assigned = body.co_varnames[body.co_argcount + body.co_kwonlyargcount :]
    return {*assigned, *(name for name in body.co_cellvars if name not in body.co_varnames)}


@functools.lru_cache(maxsize=4096)
def _mentioned(body: CodeType) -> frozenset[Any]:
    texts = (text for inner in code.nested(body) for text in inner.co_consts if type(text) is str)
    return code.variables(body).union(texts)


def _writes_in(body: CodeType) -> list[Write]:
    _, node = program.definition(body)
    return stores.of(node) if node else []


def _seeds_a_generator(trial: Sequence[CodeType]) -> bool:
    for body in trial:
        _, node = program.definition(body)
        if node and body.co_name != "__init__" and any(map(_is_seeding, program.nodes(node))):
            return True
    return False


def _is_seeding(node: ast.AST) -> bool:
    """Tell a call that seeds something which the trial was given, as in `rng.seed(n)` or `env.reset(seed=n)`."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and spelling(node.func)):
        return False
    variable = words(node.func)[0]
    if variable in sys.modules or isinstance(vars(sys.modules["__main__"]).get(variable), ModuleType):
        return False  # that seeds a library's global generator
    names = [node.func.attr, *(str(keyword.arg) for keyword in node.keywords)]
    return any("seed" in name or name.endswith(("set_state", "setstate")) for name in names)
