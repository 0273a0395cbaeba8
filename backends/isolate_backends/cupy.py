"""CuPy. Its pool on each GPU reads its limit from the environment when it is first used."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping

from isolate import Backend, Fault, Settings

_LIMIT = "CUPY_GPU_MEMORY_LIMIT"  # bytes, or a percentage of the GPU; 0 is no limit
_REFUSAL = re.compile(
    r"Out of memory allocating ([\d,]+) bytes \(allocated so far: ([\d,]+) bytes, limit set to: ([\d,]+) bytes"
)


class CuPyBackend(Backend):
    name = "cupy"
    module = "cupy"

    def environment(self, settings: Settings) -> Mapping[str, str | None]:
        if not settings.memory_limit:
            return {}
        return {_LIMIT: str(min(settings.memory_limit, _own_limit(settings) or settings.memory_limit))}

    def diagnose(self, error: BaseException) -> Fault | None:
        return self.diagnose_output(str(error))

    def diagnose_output(self, text: str) -> Fault | None:
        """It names its limit even when it was the driver that refused."""
        for figures in _REFUSAL.findall(text)[-1:]:
            asked, held, limit = (int(figure.replace(",", "")) for figure in figures)
            if asked + held > limit:
                return Fault("gpu_memory", asked + held)  # no `usage` counts what the pool holds
        return None


def _own_limit(settings: Settings) -> int:
    given = os.environ.get(_LIMIT, "0")
    with contextlib.suppress(ValueError):
        return int(float(given[:-1]) / 100 * settings.memory_total) if given.endswith("%") else int(given)
    return 0
