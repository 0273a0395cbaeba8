"""What the calling program did to other modules before the sweep, as read from its text."""

from __future__ import annotations

import ast
import functools
import re
import sys
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from isolate._state.pickles.parcel import module_of
from isolate._state.pickles.pickling import SCALARS
from isolate._state.text import code, program
from isolate._state.text.program import FUNCTIONS, Text
from isolate._system import origins

from .package_variables import FILLS
from .places import MISSING, attributes
from .reach import called_from

_VERBS = (
    r"set(?:_\w+|[A-Z]\w+|up|err|locale|default\w+)?|(?:un)?register\w*|parse_?(?:config|flag|args|command)\w*|parse"
    r"|init(?:_run|_process_group)?|initiali[sz]e\w*|(?:en|dis)able(?:_\w+)?|configure\w*|use(?:_\w+)?|bind(?:_\w+)?|install\w*"
    r"|\w*seed(?:_all|_everything)?|autolog|add_\w+|(?:monkey_)?patch_\w+|monkey_patch|activate"
)
_SETS_UP = re.compile(_VERBS)
_SETS_UP_A_BLOCK = re.compile(rf"{_VERBS}|\w*(?:config|option|setting|_context|_scope|_mode|errstate)\w*")
_WORTH_PARSING = re.compile(
    rf"^\s*(?:@|\w+ = )?(?:[\w.]*\.)?(?:{_VERBS})\(|^(?!self)\w+\.[\w.]+(?:\[.*\])? = ", re.M
)
# These reach a trial in other ways, or belong to its own process.
_LEFT = ("sys", "os.environ", "isolate")

Step = tuple[str, Any]  # "attribute" or "item", and its name or key


class Assignment(NamedTuple):
    module: str
    steps: tuple[Step, ...]
    in_place: bool  # the container was filled, not replaced
    place: str


class Call(NamedTuple):
    """A call into an installed package, made for its effect."""

    module: str
    steps: tuple[
        Step, ...
    ]  # to what was called; none for `setattr` on the module, with a name that is worked out
    place: str
    spelling: str
    sets_up: bool  # its name says so

    @property
    def name(self) -> str:
        return ".".join([self.module, *(str(key) for _, key in self.steps)])


class SetUp:
    """`trial` holds the functions that a trial calls itself, and `whole` the modules that it imports."""

    def __init__(self, trial: Sequence[FunctionType], whole: Iterable[str]) -> None:
        self.assignments: dict[tuple[str, tuple[Step, ...]], Assignment] = {}
        self.variables: dict[str, str] = {}  # of the environment, each with its place
        self.calls: list[Call] = []
        self.imports: list[str] = []  # made only for their effect
        self._imported: list[str] = []
        self._called: list[Any] = []
        self._read_program()
        self.imports = _unused_imports(tuple(program.texts()))
        self.imports = [name for name in self.imports if name in sys.modules and origins.is_third_party(name)]
        for name in sorted(set(filter(origins.is_users, self._imported)) - {*whole, *self.imports}):
            text = program.text_of(origins.location(sys.modules[name]) or "")
            if _WORTH_PARSING.search(text.source):
                self._read(text, text.tree.body, vars(sys.modules[name]))
        repeated = {id(fn.__code__) for fn in trial}
        for fn in called_from(self._called):
            if id(fn.__code__) not in repeated and _may_set_up(fn):
                text, node = program.definition(fn.__code__)
                if isinstance(node, ast.FunctionDef):
                    self._read(text, node.body, _scope_of(fn))

    def _read_program(self) -> None:
        main, frames = vars(sys.modules["__main__"]), program.frames()
        running = {program.definition(f.f_code)[0].name for f in frames if f.f_code.co_name == "<module>"}
        for text in program.texts():
            if text.name not in running:
                self._read(text, text.tree.body, main)
        for frame in reversed(frames):
            text, node = program.definition(frame.f_code)
            if isinstance(node, (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef)):
                self._read(text, node.body, program.variables(frame), frame.f_lineno)

    def _read(
        self, text: Text, body: list[ast.stmt], known: Mapping[str, Any], last: int | None = None
    ) -> None:
        """Go through the statements that have run, up to the line `last`."""
        aliases: dict[str, tuple[str, list[str]]] = {}
        bound: dict[str, Any] = {}
        scope: Mapping[str, Any] = ChainMap(bound, known)  # type: ignore[arg-type]
        stack = body[::-1]
        while stack and (node := stack.pop()).lineno <= (last or node.lineno):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                for name, module, members in _bindings(node):
                    value = sys.modules.get(".".join([module, *members]), MISSING)
                    value = attributes(sys.modules.get(module)).get(members[0], value) if members else value
                    self._imported.append(module)
                    if known.get(name, MISSING) is MISSING or known[name] is value:
                        aliases[name], bound[name] = (module, members), value
            for part in _of_interest(node):
                self._note(part, node, text, scope, aliases)
            if (
                isinstance(node, ast.With) and last and last <= (node.end_lineno or 0)
            ):  # the sweep is inside it
                for call in [
                    item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call)
                ]:
                    found = _in_package(call.func, scope, aliases)
                    if (
                        found
                        and origins.is_third_party(found[0])
                        and _SETS_UP_A_BLOCK.fullmatch(str(found[1][-1][1]))
                    ):
                        self.calls.append(
                            Call(*found, text.place(call), ast.unparse(call.func), sets_up=True)
                        )
            stack += [] if isinstance(node, FUNCTIONS) else _blocks(node, scope, last)[::-1]

    def _note(
        self, node: Any, statement: ast.stmt, text: Text, scope: Mapping[str, Any], aliases: Any
    ) -> None:
        place = text.place(node)
        if not isinstance(node, ast.Call):
            if isinstance(node.ctx, ast.Store):
                return self._assign(node, False, place, scope, aliases)
            node = ast.Call(node, [], [], lineno=node.lineno)  # a decorator
        self._called.append(program.value_of(node.func, scope))
        if isinstance(node.func, ast.Attribute):
            self._called.append(program.value_of(node.func.value, scope))
            if node.func.attr in FILLS:
                self._assign(node.func.value, True, place, scope, aliases)
        spelling = ast.unparse(node.func) if program.chain(node.func) else ""
        if spelling.endswith(("environ.update", "environ.setdefault")):
            texts = (
                getattr(part, "value", None)
                for arg in node.args[:1]
                for part in (arg, *getattr(arg, "keys", ()))
            )
            names = (*texts, *(keyword.arg for keyword in node.keywords))
            self.variables.update((name, place) for name in names if isinstance(name, str))
        match node.args:
            case [ast.Constant(str(path)), *_] if spelling.rpartition(".")[2] in ("setattr", "patch"):
                target = getattr(next(iter(program.parse(path).body), None), "value", None)
                return self._assign(target, False, place, sys.modules, {})
            case [holder, ast.Constant(str(name)), *_] if spelling.endswith(("setattr", "patch.object")):
                return self._assign(ast.Attribute(holder, name), False, place, scope, aliases)
            case [holder, _, _] if spelling == "setattr":
                if type(module := program.value_of(holder, scope)) is ModuleType and origins.is_installed(
                    module.__name__
                ):
                    self.calls.append(Call(module.__name__, (), place, spelling, sets_up=True))
        if found := _in_package(node.func, scope, aliases):
            sets_up = _sets_up(found[1], node, statement, scope)
            if (
                sets_up
                or isinstance(statement, (*FUNCTIONS, ast.ClassDef))
                or _is_for_effect(node, statement)
            ):
                self.calls.append(Call(*found, place, spelling, sets_up))

    def _assign(
        self, target: Any, in_place: bool, place: str, scope: Mapping[str, Any], aliases: Any
    ) -> None:
        if not (found := _locate(target, scope, aliases)) or found[0] == "__main__":
            return
        module, steps = found
        dotted = ".".join([module, *(str(name) for _, name in steps)]) + "."
        if dotted.startswith("os.environ.") and steps[1:]:
            self.variables[str(steps[1][1])] = place
        if MISSING in (keys := [key for _, key in steps]):  # any key may have been set, so take them all
            steps, in_place = steps[: keys.index(MISSING)], True
        if steps and not dotted.startswith(tuple(f"{name}." for name in _LEFT)):
            self.assignments[module, tuple(steps)] = Assignment(module, tuple(steps), in_place, place)


def _scope_of(fn: FunctionType) -> Mapping[str, Any]:
    own = dict.fromkeys((*fn.__code__.co_varnames, *fn.__code__.co_cellvars), MISSING)
    return ChainMap(code.closure(fn), own, fn.__globals__)


def _in_package(node: ast.AST, scope: Mapping[str, Any], aliases: Any) -> tuple[str, tuple[Step, ...]] | None:
    found = _locate(node, scope, aliases)
    if found and found[1] and origins.is_installed(found[0]) and not origins.is_ours(found[0]):
        return found[0], tuple(found[1])
    return None


def _locate(node: ast.AST, scope: Mapping[str, Any], aliases: Any) -> tuple[str, list[Step]] | None:
    """Return the module that an expression starts from, and the steps from there."""
    if not (parts := program.chain(node)):
        return None
    root = scope.get(parts[0], MISSING)
    if (
        issubclass(type(root), ModuleType)
        and sys.modules.get(name := attributes(root).get("__name__")) is root
    ):
        module, members = name, []
    elif parts[0] in aliases:
        module, members = aliases[parts[0]]
    elif issubclass(type(root), (type, FunctionType)) and "<" not in root.__qualname__:
        module, members = module_of(root), root.__qualname__.split(".")
    elif (
        origins.is_installed(home := module_of(type(root)))
        and attributes(sys.modules.get(home)).get(parts[0]) is root
    ):
        module, members = home, [parts[0]]  # a library's one object, imported in another cell
    else:
        return None
    steps: list[Step] = [("attribute", member) for member in members]
    for step in parts[1]:
        key = step.attr if isinstance(step, ast.Attribute) else program.value_of(step.slice, scope)
        literal = isinstance(step, ast.Attribute) or isinstance(step.slice, ast.Constant)
        steps.append(
            ("attribute" if isinstance(step, ast.Attribute) else "item", key if literal else MISSING)
        )
    while steps[1:] and f"{module}.{steps[0][1]}" in sys.modules:
        module = f"{module}.{steps.pop(0)[1]}"
    return (module, steps) if module in sys.modules else None


def _is_for_effect(call: ast.Call, statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and statement.value is call


def _sets_up(steps: Sequence[Step], call: ast.Call, statement: ast.stmt, scope: Mapping[str, Any]) -> bool:
    *holders, verb = ("", *ast.unparse(call.func).split(".")[:-1], str(steps[-1][1]))
    updates_settings = verb == "update" and holders[-1].lower() in ("config", "settings", "options")
    if not (updates_settings or _SETS_UP.fullmatch(verb)):
        return False
    subject = program.value_of(call.args[0], scope) if call.args[1:] else None
    if subject is not MISSING and type(subject) not in SCALARS and not callable(subject):
        return False  # it changes that object, which travels if the trial uses it
    return (
        _is_for_effect(call, statement)
        or verb in ("init", "init_run", "autolog")
        or (isinstance(statement, (*FUNCTIONS, ast.ClassDef)) and "register" in verb)
    )


def _may_set_up(fn: FunctionType) -> bool:
    """Spare the parsing of files that cannot hold anything of interest."""
    names = code.names(fn.__code__)
    if any(map(_SETS_UP.fullmatch, names)) or "config" in names:
        return True
    stores = code.has(fn.__code__, "STORE_ATTR", "STORE_SUBSCR") or not names.isdisjoint(FILLS)
    foreign = (fn.__globals__.get(name) for name in names)
    return stores and (
        code.has(fn.__code__, "IMPORT_NAME") or any(isinstance(v, (type, ModuleType)) for v in foreign)
    )


@functools.lru_cache(maxsize=1 << 15)
def _of_interest(statement: ast.stmt) -> list[ast.AST]:
    """Return a statement's calls, its assignments to attributes and items, and its bare decorators."""
    bare = [part for part in getattr(statement, "decorator_list", ()) if program.chain(part)]
    return bare + [
        node
        for node in program.evaluated(statement)
        if isinstance(node, ast.Call)
        or (isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store))
    ]


def _blocks(node: ast.stmt, scope: Mapping[str, Any], last: int | None) -> list[ast.stmt]:
    if isinstance(node, ast.If) and not node.lineno <= (last or 0) <= (node.end_lineno or 0):
        if (taken := program.truth(node.test, scope)) is not None:
            return node.body if taken else node.orelse
    inner = [
        c.body if isinstance(c, (ast.ExceptHandler, ast.match_case)) else [c]
        for c in ast.iter_child_nodes(node)
    ]
    return [child for block in inner for child in block if isinstance(child, ast.stmt)]


def _bindings(node: ast.Import | ast.ImportFrom) -> list[tuple[str, str, list[str]]]:
    """Return each variable that an import sets, with the module and the member that it then holds."""
    if isinstance(node, ast.ImportFrom):
        return [] if node.level else [(a.asname or a.name, node.module or "", [a.name]) for a in node.names]
    return [
        (a.asname, a.name, []) if a.asname else (origins.top(a.name), origins.top(a.name), [])
        for a in node.names
    ]


@functools.lru_cache(maxsize=8)
def _unused_imports(texts: tuple[Text, ...]) -> list[str]:
    """Return what the program imports and never mentions again."""
    nodes = [node for text in texts for node in program.nodes(text.tree)]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    members = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    found = []
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                first, *rest = [alias.asname] if alias.asname else alias.name.split(".")
                found += [] if first in used and members.issuperset(rest) else [alias.name]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            found += [f"{node.module}.{a.name}" for a in node.names if (a.asname or a.name) not in used]
            if used.isdisjoint(alias.asname or alias.name for alias in node.names):
                found.append(node.module or "")
    return list(dict.fromkeys(found))
