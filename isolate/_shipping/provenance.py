"""Why a module's value differs between the caller and a worker, as far as the program's text tells.

The caller's value is the right one, unless the module worked it out from its own process at import.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._host import origins
from .._wire.messages import Path
from . import program
from .writes import spelling


class Provenance:
    """`differs` tells whether an environment variable may be another here than in the caller."""

    def __init__(
        self, source_of: Callable[[str], str], script: Iterable[str], differs: Callable[[str], bool]
    ):
        self._source_of = source_of
        self._script = tuple(script)
        self._differs = differs
        self._derived: dict[str, set[str]] = {}

    def is_per_process(self, module: str, name: Any) -> bool:
        """Tell whether the module's variable, attribute or key of this name depends on the process."""
        return name in self._derived_in(module)

    def is_assigned(self, path: Path, modules: Iterable[str]) -> bool:
        """Tell whether anything but the module's import may have set this place."""
        name, holder = path[-1], str(path[-2]).rpartition(".")[2]
        sources = [(text, "__main__") for text in self._script] + [(self._source_of(m), m) for m in modules]
        for source, module in sources:
            tree = program.parse(source if str(name) in source else "")
            scopes = [tree] if module != path[0] else _functions(tree)
            for target, value in (found for scope in scopes for found in _stores(scope, name)):
                base = spelling(target).rpartition(".")[2]
                is_meant = base == holder or (module == "__main__" and base != "self")
                if (
                    is_meant
                    if base
                    else module == path[0] and not self._depends(value, self._derived_in(module))
                ):
                    return True
        return False

    def assigns_any_name(self) -> bool:
        """Tell whether the script sets attributes by names that it works out."""
        nodes = (
            node for text in self._script if "setattr" in text for node in program.nodes(program.parse(text))
        )
        calls = (node for node in nodes if isinstance(node, ast.Call) and spelling(node.func) == "setattr")
        return any(call.args[1:] and not isinstance(call.args[1], ast.Constant) for call in calls)

    def is_unseeded(self, path: Path) -> bool:
        """Tell whether the statement that makes this value leaves its generator to seed itself."""
        statements = program.nodes(program.parse(self._source_of(path[0])))
        for node in (single for statement in statements for single in _unpacked(statement)):
            if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value and path[-1] in _targets(node):
                text = ast.unparse(node.value)
                return not re.search(r"(?i)seed|random_state|(rng|random\w*|generator)\([^)]", text)
        return False

    def _derived_in(self, module: str) -> set[str]:
        if module not in self._derived:
            derived = self._derived[module] = set()
            tree = program.parse(self._source_of(module))
            for node in program.nodes(tree):
                if isinstance(node, (ast.Import, ast.ImportFrom)):
                    for other in filter(origins.is_users, _imported(node, module)):
                        theirs = self._derived_in(other)
                        derived |= {a.asname or a.name for a in node.names if a.name in theirs}
                        derived |= theirs if node.names[0].name == "*" else {f".{name}" for name in theirs}
            for _ in range(2):  # a function may stand above what it uses
                self._follow(tree.body, derived, False, "")
        return self._derived[module]

    def _follow(self, body: Iterable[ast.AST], derived: set[str], within: bool, function: str) -> None:
        """Add the names that these statements derive from the process. `within`: whether they run depends on it."""
        for node in (single for statement in body for single in _unpacked(statement)):
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                inner = set(derived)
                self._follow(node.body, inner, False, node.name)
                nodes = program.nodes(node)
                own = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
                kept = {name for n in nodes if isinstance(n, ast.Global) for name in n.names}
                derived |= inner - (own - kept - {name for n in nodes for name, _ in _fields(n)})
                defaults = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
                derived.update(["__defaults__"] if any(self._depends(d, derived) for d in defaults) else [])
                continue
            parts = list(program.evaluated(node))
            derived.update(name for part in parts for name, v in _fields(part) if self._depends(v, derived))
            depends = within or any(self._is_source(part, derived) for part in parts)
            if depends and not isinstance(node, ast.ClassDef):
                derived.update([function] if isinstance(node, ast.Return) else _targets(node))
            blocks = (ast.stmt, ast.ExceptHandler, ast.match_case)
            inside = [child for child in ast.iter_child_nodes(node) if isinstance(child, blocks)]
            self._follow(inside, derived, depends and not isinstance(node, ast.ClassDef), function)
            if depends and any(isinstance(child, ast.Return) for child in inside):
                derived.add(function)

    def _depends(self, value: ast.AST | None, derived: set[str]) -> bool:
        return value is not None and any(self._is_source(node, derived) for node in program.nodes(value))

    def _is_source(self, node: ast.AST, derived: set[str]) -> bool:
        if isinstance(node, ast.Name):
            return isinstance(node.ctx, ast.Load) and node.id in derived
        if isinstance(node, ast.Attribute):
            return isinstance(node.ctx, ast.Load) and not derived.isdisjoint((node.attr, f".{node.attr}"))
        if isinstance(node, ast.Constant):
            return isinstance(node.value, str) and (self._differs(node.value) or "nvidia-smi" in node.value)
        if isinstance(node, ast.Call):
            words = spelling(node.func).split(".")
            # `torch.device("cpu")` asks nothing, and neither does `model.cuda()`.
            asks = words[-1] != "cuda" and not (words[-1] == "device" and node.args)
            return asks and any(map(origins.PROCESS.search, words[-2:]))
        return False


def _unpacked(node: Any) -> list[Any]:
    """Read `a, b = 1, 2` as two statements."""
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            return [ast.Assign([target], value) for target, value in zip(targets, values, strict=True)]
    return [node]


def _functions(tree: ast.AST) -> list[Any]:
    return [node for node in program.nodes(tree) if isinstance(node, program.FUNCTIONS)]


def _imported(node: ast.Import | ast.ImportFrom, module: str) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    package = (getattr(sys.modules.get(module), "__package__", None) or "").split(".")
    base = ".".join(
        filter(None, [*(package[: len(package) - node.level + 1] if node.level else ()), node.module])
    )
    return [base, *(f"{base}.{alias.name}" for alias in node.names)]


def _key(node: ast.AST) -> Any:
    if isinstance(node, ast.Subscript):
        return node.slice.value if isinstance(node.slice, ast.Constant) else None
    return getattr(node, "id", getattr(node, "attr", None))


def _targets(statement: ast.AST) -> list[Any]:
    parts = program.evaluated(statement)
    return [_key(part) for part in parts if isinstance(getattr(part, "ctx", None), ast.Store)]


def _fields(node: ast.AST) -> list[tuple[Any, ast.AST]]:
    """Return the keys, keywords or attributes that this node gives values to."""
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return [(key.value, value) for key, value in pairs if isinstance(key, ast.Constant)]
    if isinstance(node, ast.Assign):
        return [(_key(target), node.value) for target in node.targets if not isinstance(target, ast.Name)]
    if isinstance(node, ast.Call) and spelling(node.func).endswith("add_argument") and node.args:
        option = str(getattr(node.args[-1], "value", "")).lstrip("-").replace("-", "_")
        return [(option, keyword.value) for keyword in node.keywords if keyword.arg == "default"]
    return [(node.arg, node.value)] if isinstance(node, ast.keyword) else []


def _stores(scope: ast.AST, name: Any) -> Iterator[tuple[ast.AST, ast.AST | None]]:
    """Yield the holder and the value of each assignment to `name`. A global has no holder but the scope."""
    nodes = program.nodes(scope)
    is_global = any(isinstance(node, ast.Global) and name in node.names for node in nodes)
    for node in nodes:
        if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign)):
            for part in program.evaluated(node):
                if isinstance(getattr(part, "ctx", None), ast.Store) and _key(part) == name:
                    if is_global or not isinstance(part, ast.Name):
                        yield getattr(part, "value", scope), node.value
        elif (
            isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "update"
        ):
            if any(key == name for part in program.nodes(node) for key, _ in _fields(part)):
                yield node.func.value, None
        elif isinstance(node, ast.Call) and spelling(node.func) == "setattr" and node.args[2:]:
            if getattr(node.args[1], "value", None) == name:
                yield node.args[0], None
