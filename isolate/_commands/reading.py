"""Reading a script, without running it, for the packages that can be imported before its first line.

A script runs once, so a wrong guess cannot be taken back. A package counts only if the script is sure to
import it, and does nothing before then that could change what the import does.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from isolate._gpu.variables import PINNING
from isolate._system import origins

from .locating import find_module
from .scripts import PythonScript

_MOST_FILES = 300  # of the user's; a checkout of a large library has thousands
_SETTERS = ("putenv", "unsetenv", "load_dotenv")
_OPAQUE = ("exec", "eval", "runpy", "import_module", "__import__", "exec_module", "chdir", "meta_path")
_READERS = ("get", "copy", "keys", "values", "items")
# Setting these has no effect: the first two are pinned, and the last is read as Python starts.
_WITHOUT_EFFECT = (*PINNING, "PYTHONHASHSEED")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class _Place(NamedTuple):
    package: str  # for relative imports
    is_main: bool
    is_certain: bool  # the script is sure to get here


def read(script: PythonScript, frameworks: Collection[str]) -> tuple[PythonScript, set[str]]:
    """Return the script with what its text says, and the names in that text."""
    reader = _Reader(script.path, frameworks)
    try:
        reader.read(script)
    except RecursionError:  # what came before still holds
        reader.is_late = reader.sets_variables = True
    found = script._replace(
        sources=tuple(reader.sources.items()),
        early=tuple(reader.early),
        imports_late=reader.is_late,
        sets_variables=reader.sets_variables,
        sets_threads=reader.sets_variables and reader.names_threads,
    )
    return found, reader.names


class _Reader:
    """Follows the statements in the order in which they run. Whatever is mentioned may be called."""

    def __init__(self, path: tuple[str, ...], frameworks: Collection[str]) -> None:
        self.sources: dict[str, bytes] = {}
        self.early: dict[str, None] = {}
        self.names: set[str] = set()
        self.is_late = self.sets_variables = self.names_threads = False
        self._path, self._frameworks = path, frameworks
        self._is_over = False  # no later import is early
        self._is_wary = False  # the path or a seed has changed, which only a framework's import is above
        self._kinds: dict[str, str] = {}
        self._foreign: set[str] = set()  # names that stand for installed code, other than a framework's
        self._unread: defaultdict[str, list[tuple[_Function, _Place]]] = defaultdict(list)

    def read(self, script: PythonScript) -> None:
        file, package = str(Path(script.folder, script.target)), ""
        if script.is_module:
            spec = find_module(f"{script.target}.__main__", self._path)
            package = script.target if spec else script.target.rpartition(".")[0]
            spec = spec or find_module(script.target, self._path)
            file = (spec and spec.origin) or ""
            self._import(package, (), _Place("", False, True))
        self._file(file, _Place(package, True, True))
        self._is_over = True
        while self._unread:
            self._call(next(iter(self._unread)), is_certain=False)

    def _file(self, file: str, place: _Place) -> None:
        tree = None
        if file.endswith(".py") or place.is_main:
            with contextlib.suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the script's own run will show them
                if len(self.sources) < _MOST_FILES:
                    tree = ast.parse(self.sources.setdefault(file, Path(file).read_bytes()))
        if tree:
            self._each(tree.body, place)
        else:
            self._is_over = self.is_late = True

    def _each(self, nodes: Iterable[ast.AST | None], place: _Place) -> None:
        for node in filter(None, nodes):
            self._visit(node, place)

    def _visit(self, node: ast.AST, place: _Place) -> None:
        match node:
            case ast.Import(aliases):
                for alias in aliases:
                    self._import(alias.name, (), place)
                    self._bind(alias.asname or origins.top(alias.name), alias.name)
            case ast.ImportFrom():
                self._import_from(node, place)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._each([*node.decorator_list, *node.args.defaults, *node.args.kw_defaults], place)
                self._foreign_call(node.decorator_list)
                self._unread[node.name].append((node, place))
            case ast.ClassDef():
                self._each(ast.iter_child_nodes(node), place)
                self._unread[node.name] += [
                    (part, place) for part in node.body if isinstance(part, _Function)
                ]
            case ast.If(test, body, orelse):
                self._branch(test, body, orelse, place)
            case ast.For() | ast.While() | ast.ExceptHandler() | ast.Match() | ast.Lambda() | ast.IfExp():
                self._each(ast.iter_child_nodes(node), place._replace(is_certain=False))
            case ast.Call(ast.Attribute(holder, method), arguments, keywords) if method in _READERS:
                self._each([*arguments, *keywords, _unless_shared(holder)], place)
                self._mention(method)
            case ast.Call(function, arguments, keywords):
                self._each([*arguments, *keywords], place)
                if isinstance(function, ast.Name):
                    self._call(function.id, place.is_certain)
                self._visit(function, place)
                self._foreign_call([function])
                self._is_wary |= "seed" in _last_name(function)
            case ast.Subscript(holder, key, use) if (
                isinstance(use, ast.Load) or getattr(key, "value", None) in _WITHOUT_EFFECT
            ):
                self._each([key, _unless_shared(holder)], place)
            case ast.Compare(left, _, others):
                self._each(map(_unless_shared, [left, *others]), place)
            case ast.Name() | ast.Attribute():
                self._each(ast.iter_child_nodes(node), place)
                self._use(node)
            case ast.Constant("environ" | "os.environ"):  # for getattr or mock.patch
                self._is_over = self.sets_variables = True
            case ast.Constant(str(text)) | ast.keyword(str(text)) if text.endswith("_NUM_THREADS"):
                self.names_threads = True
                self._each(ast.iter_child_nodes(node), place)
            case _:
                self._each(ast.iter_child_nodes(node), place)

    def _branch(self, test: ast.expr, body: list[ast.stmt], orelse: list[ast.stmt], place: _Place) -> None:
        match test:
            case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
                self._each(body if place.is_main else orelse, place)
            case _ if _last_name(test) == "TYPE_CHECKING":
                self._each(orelse, place)
            case _:
                self._visit(test, place)
                self._each([*body, *orelse], place._replace(is_certain=False))

    def _use(self, node: ast.Name | ast.Attribute) -> None:
        name, shared = _last_name(node), _shared(node)
        if shared == "environ" or name in _SETTERS:
            self._is_over = self.sets_variables = True
        elif shared == "path" or name == "addsitedir":
            self._is_wary = True
        elif shared or (name in _OPAQUE and (name != "eval" or isinstance(node, ast.Name))):
            self._is_over = self.is_late = True
        self._mention(name)

    def _mention(self, name: str) -> None:
        self.names.add(name)
        self._call(name, is_certain=False)

    def _call(self, name: str, is_certain: bool) -> None:
        found = self._unread.pop(name, [])
        for function, place in found:
            is_plain = len(found) == 1 and function.name == name and not function.decorator_list
            self._each(function.body, place._replace(is_certain=is_certain and is_plain))

    def _foreign_call(self, functions: Iterable[ast.expr]) -> None:
        """Installed code may set a variable for the script, as `load_dotenv()` does."""
        for function in functions:
            self._is_over |= any(getattr(part, "id", None) in self._foreign for part in ast.walk(function))

    def _import_from(self, node: ast.ImportFrom, place: _Place) -> None:
        with contextlib.suppress(ImportError, ValueError):  # relative, outside a package
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), place.package)
            self._import(module, [alias.name for alias in node.names if alias.name != "*"], place)
            for alias in node.names:
                self._bind(alias.asname or alias.name, module)
                if alias.asname:  # from here on we would not know it by its name
                    self._use(ast.Name(alias.name))
                elif module == "sys":
                    self._use(ast.Attribute(ast.Name("sys"), alias.name))
                self._is_over |= alias.name == "*" and "*" in self._foreign

    def _bind(self, name: str, module: str) -> None:
        package = origins.top(module)
        if self._kinds.get(package) == "installed" and package not in self._frameworks:
            self._foreign.add(name)

    def _import(self, module: str, members: Collection[str], place: _Place) -> None:
        parts = module.split(".") if module else []
        self.names.update(parts, members)
        kind = self._load(parts[0], place) if parts else ""
        if kind == "own":
            inner = [".".join(parts[:length]) for length in range(2, len(parts) + 1)]
            for name in (*inner, *(f"{module}.{member}" for member in members)):
                self._load(name, place)
        elif kind == "installed":
            is_early = not self._is_over and (not self._is_wary or parts[0] in self._frameworks)
            if is_early and place.is_certain:
                self.early.update(dict.fromkeys([module, *(f"{module}:{member}" for member in members)]))
            elif not any(origins.top(name) == parts[0] for name in self.early):
                self._is_over = self.is_late = True  # its import may set variables for the next
        elif kind == "missing" and self._is_wary:  # it may be on the new path, and do anything
            self._is_over = self.is_late = True

    def _load(self, name: str, place: _Place) -> str:
        """Say what kind of module this is. One of the user's is read, the first time."""
        if name not in self._kinds:
            spec = find_module(name, self._path)
            home = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
            if origins.is_ours(name) or not home or origins.is_installed_path(home):
                kind = "installed" if home else "missing"
                self._kinds[name] = kind if origins.is_third_party(name) else "standard"
            else:
                self._kinds[name] = "own"
                if spec and spec.origin:
                    package = name if spec.submodule_search_locations else name.rpartition(".")[0]
                    self._file(spec.origin, _Place(package, False, place.is_certain))
        return self._kinds[name]


def _last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _shared(node: ast.expr) -> str:
    """Name the container that imports depend on, if this is one."""
    name = _last_name(node)
    if name in ("environ", "environb"):
        return "environ"
    is_of_sys = isinstance(node, ast.Attribute) and _last_name(node.value).endswith("sys")
    return name if is_of_sys and name in ("path", "modules") else ""


def _unless_shared(node: ast.expr) -> ast.expr | None:
    """Leave out a container that is only being read."""
    return None if _shared(node) else node
