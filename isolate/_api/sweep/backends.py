"""The backends of one sweep."""

from __future__ import annotations

from typing import NamedTuple

from isolate._api.options import Options
from isolate._backend import Backend, imported, known_backends, known_libraries


class SweepBackends(NamedTuple):
    frameworks: list[Backend]
    chosen: list[Backend]  # the frameworks that pin and cap
    every: list[Backend]  # the frameworks, and the rows of the table of libraries

    @classmethod
    def of(cls, options: Options) -> SweepBackends:
        known = known_backends()
        if isinstance(options.backend, Backend):
            known[options.backend.name] = options.backend
        frameworks = list(known.values())
        if options.backend == "auto":
            chosen = frameworks
        elif isinstance(options.backend, str):
            chosen = [known[options.backend]]
        else:
            chosen = [options.backend] if options.backend else []
        return cls(
            frameworks, chosen, [*frameworks, *(row for row in known_libraries() if row.name not in known)]
        )

    def gpus_chosen_by_program(self) -> tuple[int, ...]:
        indices = (index for backend in imported(self.frameworks) for index in backend.chosen_gpus())
        return tuple(dict.fromkeys(indices))
