"""Which modules can be imported ahead of a trial. What is found out lasts as long as the caller."""

from __future__ import annotations

from collections.abc import Iterable

from isolate._text import Once, duration
from isolate._workers.wire.orders import Unfit, is_within, package_of

from .template_handle import TemplateKey

_SLOW = 0.2  # seconds


class UnfitModules:
    def __init__(self) -> None:
        self.fit: set[str] = set()
        self._unfit: set[str] = set()
        self._reasons = Once()

    def without(self, modules: Iterable[str]) -> list[str]:
        """Return the other modules, each after its package: if that is unfit, all of it is."""
        names = dict.fromkeys(name for module in modules for name in (package_of(module), module))
        return [name for name in names if not any(is_within(name, bad) for bad in self._unfit)]

    def add(self, module: str) -> None:
        self._unfit.add(module)
        self.fit.discard(module)

    def notice(self, unfit: Unfit) -> str | None:
        """Return what to tell the user, once for each reason: many modules may import the one at fault."""
        name = unfit.module.replace(":", ".")
        if not unfit.reason or unfit.seconds < _SLOW or not self._reasons.is_new(unfit.reason):
            return None
        return (
            f"{name} cannot be preloaded, because importing it {unfit.reason}. Each trial imports it anew, which "
            f"takes up to {duration(unfit.seconds)}. With reuse=True that happens once for each slot."
        )


_known: dict[tuple[object, ...], UnfitModules] = {}


def unfit_for(key: TemplateKey, variables: Iterable[str]) -> UnfitModules:
    """The answer depends on the variables that libraries read, and nothing starts CUDA where there is no GPU."""
    return _known.setdefault((key.gpus > 0, key.installed, *map(key.env.get, variables)), UnfitModules())
