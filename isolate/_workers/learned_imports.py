"""What each function is known to import. It lasts as long as the caller."""

from __future__ import annotations

from collections.abc import Iterable

from isolate._system.origins import is_third_party
from isolate._workers.wire.messages import StaticImports
from isolate._workers.wire.orders import package_of


class LearnedImports:
    def __init__(self, imports: StaticImports) -> None:
        self.certain = {package_of(module) for module in imports.modules}
        self.modules = dict.fromkeys(imports.modules, True)  # true: the user's own code asks for it
        self.strict = False
        # Not certain: the function may set a variable before it imports one of these itself.
        self.learn((name, True) for name in (imports.commands.modules if imports.commands else ()))

    @property
    def packages(self) -> set[str]:
        return {
            package_of(name)
            for name, direct in self.modules.items()
            if direct and is_third_party(package_of(name))
        }

    def learn(self, modules: Iterable[tuple[str, bool]]) -> None:
        for name, direct in modules:
            if not self.strict or package_of(name) in self.certain:
                self.modules.setdefault(name, direct)

    def unlearn(self) -> None:
        """Keep to packages that the function imports before any of its own statements run."""
        self.strict = True
        self.modules = {
            name: direct for name, direct in self.modules.items() if package_of(name) in self.certain
        }


_by_function: dict[StaticImports, LearnedImports] = {}


def learned_for(imports: StaticImports) -> LearnedImports:
    if imports not in _by_function:
        if len(_by_function) > 1000:
            _by_function.clear()
        _by_function[imports] = LearnedImports(imports)
    return _by_function[imports]
