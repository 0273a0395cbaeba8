"""What can be imported for a trial before it starts, going by its function's code."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from isolate._api.options import Options
from isolate._external import External, Plan
from isolate._state.pickles.pickling import Pickler
from isolate._state.snapshot.reach import Reach
from isolate._state.text import code
from isolate._store.inputs.fingerprint import fingerprint
from isolate._system import origins
from isolate._workers.wire.messages import StaticImports
from isolate._workers.wire.orders import package_of

from .backends import SweepBackends


class Preloads:
    def __init__(self, options: Options, backends: SweepBackends) -> None:
        self._options, self._backends = options, backends
        self.plan: Plan | None = None  # once a function has been met that runs another program

    def plan_for(self, externals: Sequence[External]) -> Plan:
        self.plan = self.plan or externals[0].new_plan(self._options, self._backends.frameworks)
        return self.plan

    def of_function(self, fn: Any, reach: Reach, externals: Sequence[External]) -> StaticImports:
        order = {name: position for position, name in enumerate(list(sys.modules))}
        modules = sorted(reach.installed, key=lambda name: (order.get(origins.top(name), 0), name))
        if isinstance(self._options.backend, str) and self._options.backend != "auto":
            modules += [backend.module for backend in self._backends.chosen if backend.module]
        entry = code.underlying(fn)
        # An initializer runs first, and may set variables that these imports read.
        if entry and self._options.initializer is None:
            modules += code.leading_imports(entry.__code__)
        names: set[str] = set().union(*[code.names(part.__code__) for part in reach.functions])
        names.update(piece for name in modules for piece in name.replace(":", ".").split("."))
        packages = set(map(package_of, modules))
        for backend in self._backends.every:
            if backend.module in packages:
                modules += backend.preload(names)
        return StaticImports(
            key=fingerprint(entry.__code__ if entry else code.name_of(fn)),
            modules=tuple(dict.fromkeys(["isolate_backends", *modules])),
            commands=self.plan_for(externals).guests(externals) if externals else None,
        )

    def of_point(self, imports: StaticImports, fn: Any, params: Mapping[str, Any]) -> StaticImports:
        """A point may choose the program that is run."""
        if not isinstance(fn, External):
            return imports
        program, guests = self.plan_for([fn]).guests_of_point(fn, params)
        return imports._replace(key=fingerprint((imports.key, program)), commands=guests)


def externals_in(pickler: Pickler, reach: Reach) -> list[External]:
    """Find those that were pickled, or that the user's modules hold for their functions."""
    held: list[Any] = [fn.__globals__.get(name) for fn in reach.functions for name in code.names(fn.__code__)]
    if any(isinstance(obj, type) and External in obj.__mro__ for obj in pickler.referenced):
        held += [obj for _, obj in pickler.memo.copy().values()]
    return list(dict.fromkeys(obj for obj in held if External in type(obj).__mro__))
