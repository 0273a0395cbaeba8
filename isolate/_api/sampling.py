"""`sample`: random points of a space."""

from __future__ import annotations

import math
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from isolate._text import brief

from .grid import MOST_POINTS, axes_of, length
from .options import whole


@dataclass(frozen=True)
class Interval:
    """The command line's `uniform` and `loguniform`, which need no library."""

    low: float
    high: float
    is_log: bool

    def draw(self, generator: random.Random) -> float:
        if not self.is_log:
            return generator.uniform(self.low, self.high)
        number = math.exp(generator.uniform(math.log(self.low), math.log(self.high)))
        return min(max(number, self.low), self.high)


def sample(space: Mapping[Any, Any], n: int, seed: int = 0) -> list[dict[Any, Any]]:
    """Return `n` random points, for `map`.

        isolate.sample({"lr": scipy.stats.loguniform(1e-4, 1e-1), "hidden": [64, 256], "epochs": 27}, 50)

    An axis is a choice, a SciPy or Optuna distribution is drawn from, and the rest are constants. The first
    points stay the same when `n` grows, so a search can be extended and resumed.
    """
    if not isinstance(space, Mapping):
        raise TypeError(f"sample() takes a dict of axes and distributions; got {brief(space)}")
    n, seed = whole("n", n, least=0), whole("seed", seed, least=0)
    if n > MOST_POINTS:
        raise ValueError(f"sample() gives up to {MOST_POINTS:,} points, as many as map() takes; got n={n:,}")
    # Each name has its own stream, so that its values stay the same when another is added.
    generators = {name: random.Random(f"{seed} {name}") for name in space}
    draws = {name: draw for name, value in space.items() if (draw := _drawing(name, value, generators[name]))}
    axes, _ = axes_of({name: value for name, value in space.items() if name not in draws})
    choices = _choices(axes, generators, avoid_repeats=not draws)
    points = []
    for _ in range(n):
        chosen = next(choices)
        points.append({name: draws[name]() if name in draws else chosen[name] for name in space})
    return points


def _choices(
    axes: dict[Any, Sequence[Any]], generators: dict[Any, random.Random], avoid_repeats: bool
) -> Iterator[dict[Any, Any]]:
    """With `avoid_repeats`, no combination comes again until all have come: it would only be trained twice."""
    lengths = {name: length(axis) for name, axis in axes.items()}
    total, seen = math.prod(lengths.values()), set()
    while True:
        places = tuple(generators[name].randrange(size) for name, size in lengths.items())
        if places not in seen:
            yield {name: axis[place] for (name, axis), place in zip(axes.items(), places, strict=True)}
            if avoid_repeats:
                seen.add(places)
            if len(seen) == total:
                seen.clear()


def _drawing(name: Any, value: Any, generator: random.Random) -> Callable[[], Any] | None:
    """Return what draws from the value, if it is a distribution."""
    if isinstance(value, Interval):
        return lambda: value.draw(generator)
    optuna = sys.modules.get("optuna")
    if optuna and isinstance(value, optuna.distributions.BaseDistribution):
        sampler = optuna.samplers.RandomSampler(generator.getrandbits(32))
        return lambda: sampler.sample_independent(None, None, name, value)
    is_random_variable = type(value).__module__.startswith("scipy.stats") and hasattr(value, "sample")
    if not is_random_variable and not callable(getattr(type(value), "rvs", None)):
        return None
    from numpy.random import RandomState, default_rng

    seed = generator.getrandbits(32)
    # RandomState's numbers are the same in every version of NumPy, but SciPy's newer classes do not take it.
    stream = default_rng(seed) if is_random_variable else RandomState(seed)

    def draw() -> Any:
        try:
            drawn = value.sample(rng=stream) if is_random_variable else value.rvs(random_state=stream)
        except (TypeError, ValueError) as error:
            raise ValueError(f"the distribution of {name!r} cannot be drawn from: {error}") from None
        return drawn.item() if getattr(drawn, "shape", None) == () else drawn

    return draw
