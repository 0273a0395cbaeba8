"""A registry has what a module, the script and a lazily imported plugin put into it."""

from runner import run, tell

import models
import registry


@registry.register
class B:
    pass


def trial(_):
    import plugin  # noqa: F401

    return [registry.MODELS["A"] is models.A, registry.MODELS["B"] is B, registry.NAMES]


tell(run(trial, [0]))
