"""What the calling program did to other modules before the sweep, as read from its text.

The text only says where to look. The values are taken from the modules themselves (`packages.py`).

- Read are the script or the cells, each running function up to its current line, the user's modules that those
  import, and the functions that they call. A branch is skipped if its condition is plainly false now.
- Not read is what a trial repeats: the functions that it calls, and the modules that it imports.
- Noted are assignments into modules, the environment's variables, calls into installed packages that are made
  for their effect, and imports that are never used.
- Whether a call sets something up is guessed from its name.

A place here is a file and a line, for messages.
"""

from __future__ import annotations

import ast
import functools
import re
import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from isolate._state.pickles.parcel import module_of
from isolate._state.text import code, program
from isolate._state.text.calls import called_from
from isolate._state.text.program import FUNCTIONS, Text
from isolate._state.values import MISSING, SCALARS, attributes
from isolate._system import origins

from .entries import Assignment
from .package_variables import FILLS
from .places import ModuleVariable, Step, Steps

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
_NOT_CARRIED = ("sys.", "os.environ.", "isolate.")
_DEFINITIONS = (*FUNCTIONS, ast.ClassDef)


class PackageCall(NamedTuple):
    """A call into an installed package, made for its effect."""

    module: str
    steps: Steps  # to what was called; none for `setattr` on the module, with a name that is worked out
    place: str
    spelling: str
    sets_up: bool  # its name says so

    @property
    def name(self) -> str:
        return ModuleVariable(self.module, self.steps).name


class _Scope(NamedTuple):
    """What the names in a body of statements stand for."""

    values: Mapping[str, Any]
    imported: dict[str, ModuleVariable]  # where an import statement took each from


class SetUp:
    """`called` holds the functions that a trial calls itself, and `reached` the modules that it imports."""

    def __init__(self, called: Sequence[FunctionType], reached: Iterable[str]) -> None:
        self.assignments: dict[ModuleVariable, Assignment] = {}
        self.variables: dict[str, str] = {}  # of the environment, each with its place
        self.calls: list[PackageCall] = []
        self._modules_seen: list[str] = []
        self._callees_seen: list[Any] = []
        self._read_program()
        unused = _unused_imports(tuple(program.texts()))  # so they were made only for their effect
        self.imports = [name for name in unused if name in sys.modules and origins.is_third_party(name)]
        self._read_modules(skipped={*reached, *self.imports})
        self._read_callees(skipped=called)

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

    def _read_modules(self, skipped: set[str]) -> None:
        for name in sorted(set(filter(origins.is_users, self._modules_seen)) - skipped):
            text = program.text_of(origins.location(sys.modules[name]) or "")
            if _WORTH_PARSING.search(text.source):
                self._read(text, text.tree.body, vars(sys.modules[name]))

    def _read_callees(self, skipped: Sequence[FunctionType]) -> None:
        skipped_code = {id(fn.__code__) for fn in skipped}
        for fn in called_from(self._callees_seen):
            if id(fn.__code__) not in skipped_code and _may_set_up(fn):
                text, node = program.definition(fn.__code__)
                if isinstance(node, ast.FunctionDef):
                    self._read(text, node.body, _variables_of(fn))

    def _read(
        self, text: Text, body: list[ast.stmt], known: Mapping[str, Any], last: int | None = None
    ) -> None:
        """Go through the statements that have run, up to the line `last`. `known` has the variables as they are."""
        bound: dict[
            str, Any
        ] = {}  # by the imports so far, since a function that has returned has no variables
        scope = _Scope(ChainMap(bound, known), {})  # type: ignore[arg-type]
        stack = body[::-1]
        while stack:
            statement = stack.pop()
            if last and statement.lineno > last:
                break
            if isinstance(statement, (ast.Import, ast.ImportFrom)):
                for name, source in _bindings(statement):
                    self._modules_seen.append(source.module)
                    value = _imported_value(source)
                    if known.get(name, MISSING) is MISSING or known[name] is value:
                        scope.imported[name], bound[name] = source, value
            for node in _of_interest(statement):
                self._note(node, statement, text.place(node), scope)
            if isinstance(statement, ast.With) and last and last <= (statement.end_lineno or 0):
                self._note_block_around_sweep(statement, text, scope)
            if not isinstance(statement, FUNCTIONS):
                stack += _blocks(statement, scope.values, last)[::-1]

    def _note_block_around_sweep(self, block: ast.With, text: Text, scope: _Scope) -> None:
        for item in block.items:
            call = item.context_expr
            if not isinstance(call, ast.Call) or not (callee := _in_package(call.func, scope)):
                continue
            if origins.is_third_party(callee.module) and _SETS_UP_A_BLOCK.fullmatch(
                str(callee.steps[-1].key)
            ):
                spelling = ast.unparse(call.func)
                self.calls.append(
                    PackageCall(callee.module, callee.steps, text.place(call), spelling, sets_up=True)
                )

    def _note(self, node: Any, statement: ast.stmt, place: str, scope: _Scope) -> None:
        if isinstance(node, ast.Call):
            self._note_call(node, statement, place, scope)
        elif isinstance(node.ctx, ast.Store):
            self._note_assignment(node, place, scope)
        else:  # a bare decorator
            self._note_call(ast.Call(node, [], [], lineno=node.lineno), statement, place, scope)

    def _note_call(self, call: ast.Call, statement: ast.stmt, place: str, scope: _Scope) -> None:
        self._callees_seen.append(program.value_of(call.func, scope.values))
        if isinstance(call.func, ast.Attribute):
            self._callees_seen.append(program.value_of(call.func.value, scope.values))
            if call.func.attr in FILLS:
                self._note_assignment(call.func.value, place, scope, in_place=True)
        spelling = ast.unparse(call.func) if program.chain(call.func) else ""
        if spelling.endswith(("environ.update", "environ.setdefault")):
            self.variables.update(dict.fromkeys(_keys_set_by(call), place))
        match call.args:
            case [ast.Constant(str(dotted)), *_] if spelling.rpartition(".")[2] in ("setattr", "patch"):
                target = getattr(next(iter(program.parse(dotted).body), None), "value", None)
                self._note_assignment(target, place, _Scope(sys.modules, {}))
                return
            case [holder, ast.Constant(str(name)), *_] if spelling.endswith(("setattr", "patch.object")):
                self._note_assignment(ast.Attribute(holder, name), place, scope)
                return
            case [holder, _, _] if spelling == "setattr":
                module = program.value_of(holder, scope.values)
                if type(module) is ModuleType and origins.is_installed(module.__name__):
                    self.calls.append(PackageCall(module.__name__, (), place, spelling, sets_up=True))
        if callee := _in_package(call.func, scope):
            sets_up = _sets_up(str(callee.steps[-1].key), call, statement, scope.values)
            if sets_up or isinstance(statement, _DEFINITIONS) or _is_for_effect(call, statement):
                self.calls.append(PackageCall(callee.module, callee.steps, place, spelling, sets_up))

    def _note_assignment(self, target: Any, place: str, scope: _Scope, in_place: bool = False) -> None:
        variable = _locate(target, scope)
        if not variable or variable.module == "__main__":
            return
        module, steps = variable
        dotted = f"{variable.name}."
        if dotted.startswith("os.environ.") and len(steps) > 1:
            self.variables[str(steps[1].key)] = place
        keys = [step.key for step in steps]
        if MISSING in keys:  # any key may have been set, so take them all
            steps, in_place = steps[: keys.index(MISSING)], True
        if steps and not dotted.startswith(_NOT_CARRIED):
            assignment = Assignment(module, steps, in_place, place)
            self.assignments[assignment.variable] = assignment


def _variables_of(fn: FunctionType) -> Mapping[str, Any]:
    own = dict.fromkeys((*fn.__code__.co_varnames, *fn.__code__.co_cellvars), MISSING)
    return ChainMap(code.closure(fn), own, fn.__globals__)


def _keys_set_by(call: ast.Call) -> list[str]:
    """Return the keys that are spelled out in a call of `update` or `setdefault`."""
    nodes = [node for first in call.args[:1] for node in (first, *getattr(first, "keys", ()))]
    keys = [getattr(node, "value", None) for node in nodes] + [keyword.arg for keyword in call.keywords]
    return [key for key in keys if isinstance(key, str)]


def _in_package(node: ast.AST, scope: _Scope) -> ModuleVariable | None:
    found = _locate(node, scope)
    if found and found.steps and origins.is_installed(found.module) and not origins.is_ours(found.module):
        return found
    return None


def _locate(node: ast.AST, scope: _Scope) -> ModuleVariable | None:
    """Return the innermost module that an expression leads through, and the steps from there."""
    if not (chain := program.chain(node)):
        return None
    name, links = chain
    if not (start := _origin(name, scope)):
        return None
    module, steps = start.module, [*start.steps, *map(_step, links)]
    while len(steps) > 1 and f"{module}.{steps[0].key}" in sys.modules:
        module = f"{module}.{steps.pop(0).key}"
    return ModuleVariable(module, tuple(steps)) if module in sys.modules else None


def _origin(name: str, scope: _Scope) -> ModuleVariable | None:
    """Return where in a module a variable's value is from."""
    value = scope.values.get(name, MISSING)
    if issubclass(type(value), ModuleType):
        module = attributes(value).get("__name__")
        if sys.modules.get(module) is value:
            return _member(module)
    if name in scope.imported:
        return scope.imported[name]
    if issubclass(type(value), (type, FunctionType)) and "<" not in value.__qualname__:
        return _member(module_of(value), *value.__qualname__.split("."))
    module = module_of(type(value))
    if origins.is_installed(module) and attributes(sys.modules.get(module)).get(name) is value:
        return _member(module, name)  # a library's one object, imported in another cell
    return None


def _member(module: str, *names: str) -> ModuleVariable:
    return ModuleVariable(module, tuple(Step("attribute", name) for name in names))


def _step(link: ast.Attribute | ast.Subscript) -> Step:
    """A key that is worked out is MISSING."""
    if isinstance(link, ast.Attribute):
        return Step("attribute", link.attr)
    return Step("item", link.slice.value if isinstance(link.slice, ast.Constant) else MISSING)


def _is_for_effect(call: ast.Call, statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and statement.value is call


def _sets_up(verb: str, call: ast.Call, statement: ast.stmt, values: Mapping[str, Any]) -> bool:
    """`verb` is the name that the package has for what is called."""
    holder = ast.unparse(call.func).rpartition(".")[0].rpartition(".")[2]
    updates_settings = verb == "update" and holder.lower() in ("config", "settings", "options")
    if not (updates_settings or _SETS_UP.fullmatch(verb)):
        return False
    if len(call.args) > 1:
        subject = program.value_of(call.args[0], values)
        if subject is not MISSING and type(subject) not in SCALARS and not callable(subject):
            return False  # it changes that object, which travels if the trial uses it
    return (
        _is_for_effect(call, statement)
        or verb in ("init", "init_run", "autolog")
        or (isinstance(statement, _DEFINITIONS) and "register" in verb)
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


def _blocks(statement: ast.stmt, values: Mapping[str, Any], last: int | None) -> list[ast.stmt]:
    """Return the statements inside this one that may have run."""
    if isinstance(statement, ast.If):
        holds_sweep = statement.lineno <= (last or 0) <= (statement.end_lineno or 0)
        if not holds_sweep and (is_taken := program.truth(statement.test, values)) is not None:
            return statement.body if is_taken else statement.orelse
    inner = []
    for child in ast.iter_child_nodes(statement):
        if isinstance(child, (ast.ExceptHandler, ast.match_case)):
            inner += child.body
        elif isinstance(child, ast.stmt):
            inner.append(child)
    return inner


def _bindings(statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, ModuleVariable]]:
    """Yield each variable that an absolute import sets, and what it then holds."""
    for alias in statement.names:
        if isinstance(statement, ast.ImportFrom):
            if not statement.level:
                yield alias.asname or alias.name, _member(statement.module or "", alias.name)
        elif alias.asname:
            yield alias.asname, _member(alias.name)
        else:
            yield origins.top(alias.name), _member(origins.top(alias.name))


def _imported_value(source: ModuleVariable) -> Any:
    module = sys.modules.get(source.name, MISSING)
    if not source.steps:
        return module
    return attributes(sys.modules.get(source.module)).get(source.steps[0].key, module)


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
                if first not in used or not members.issuperset(rest):
                    found.append(alias.name)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            found += [f"{node.module}.{a.name}" for a in node.names if (a.asname or a.name) not in used]
            if used.isdisjoint(alias.asname or alias.name for alias in node.names):
                found.append(node.module or "")
    return list(dict.fromkeys(found))
