"""What a sweep gives back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

from isolate._api.options import whole
from isolate._errors import IsolateError, TrialError
from isolate._goal import Goal, Mode
from isolate._public import public
from isolate._text import brief, count, keywords

from .ranking import Key, ranked
from .replay import Replay, Stored, attach
from .reports import as_dicts, unpack
from .table_row import totals

if TYPE_CHECKING:
    import typing_extensions

    _T = typing_extensions.TypeVar("_T", default=Any)  # so that a bare `Results` stays a whole type
else:
    _T = TypeVar("_T")

_FULL_ITEMS = 100
_FULL_TEXT = 2000


@public
class AttemptRecord(NamedTuple):
    """One attempt at a trial."""

    began: float  # time.time()
    seconds: float
    node: str
    gpus: tuple[str, ...]
    indices: tuple[int, ...]  # the same GPUs, as the N of cuda:N in the caller
    outcome: str  # "ok", or the name of the error


@public
@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Trial(Generic[_T]):
    """One point of a sweep, and how it ended."""

    index: int
    params: Any
    value: _T = None  # type: ignore[assignment]
    """What the function returned; None if the trial failed."""
    error: TrialError | None = None
    peak_memory: int | None = None
    """Bytes of GPU memory that its framework held at most; None if it used no GPU."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """The latest value of everything it passed to `report`."""
    history: tuple[AttemptRecord, ...] = ()
    """When and where each attempt ran."""
    directory: Path | None = None
    """Its folder; None if it has none."""
    pruned: bool = False
    """Whether it was stopped early for being behind. It is then `ok`, with the value None."""
    replay: Stored | None = None
    """What `debug` needs to run it again."""
    _reports: bytes = b""
    outdated: bool = False
    """Whether the result is wholly or partly from other code or inputs than the latest call's."""
    _unpacked: list[dict[str, Any]] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        attach(self)

    @property
    def reports(self) -> list[dict[str, Any]]:
        """Every call of `report`, with its `attempt` and `time`. Past 10,000 they are thinned evenly."""
        if (reports := self._unpacked) is None:
            object.__setattr__(self, "_unpacked", reports := as_dicts(unpack(self._reports)))
        return reports

    @property
    def ok(self) -> bool:
        return self.error is None

    @property
    def seed(self) -> int | None:
        """What `current().seed` was in the trial: None without `seed=`, or if it never ran."""
        return Replay(*self.replay).seed if self.replay else None

    @property
    def attempts(self) -> int:
        return len(self.history)

    @property
    def gpus(self) -> tuple[str, ...]:
        return self.history[-1].gpus if self.history else ()

    @property
    def duration(self) -> float:
        """Seconds that the last attempt ran."""
        return self.history[-1].seconds if self.history else 0.0

    @property
    def node(self) -> str | None:
        return self.history[-1].node if self.history else None

    def __repr__(self) -> str:
        outcome = f"value={brief(self.value)}" if self.error is None else f"error={self.error!r}"
        if self.pruned:
            outcome = "pruned"
        if self.outdated:
            outcome += ", outdated"
        return f"<Trial {self.index} ({keywords(self.params)}) {outcome}>"


def _state(trial: Trial) -> list[Any]:
    return [getattr(trial, each.name) for each in fields(Trial) if each.init]


def _restore(trial: Trial, state: list[Any]) -> None:
    """Give the fields that an older pickle lacks their defaults. So a new one goes last, before the cache."""
    for position, each in enumerate(fields(Trial)):
        object.__setattr__(trial, each.name, state[position] if position < len(state) else each.default)


# Not in its body, where the dataclass of Python 3.10 would replace them.
Trial.__getstate__, Trial.__setstate__ = _state, _restore  # type: ignore[method-assign,assignment,attr-defined]


@public
class Results(list[_T]):
    """The values in grid order. A trial that did not succeed has its `TrialError` in its place."""

    _goal_fields: tuple[str, Mode] | None = None  # a plain tuple, so that a pickle names no private module

    def __init__(self, trials: Iterable[Trial[_T]] = (), goal: tuple[str, Mode] | None = None) -> None:
        self.trials = list(trials)
        self._goal_fields = goal and (*goal,)
        values: Any = (trial.value if trial.error is None else trial.error for trial in self.trials)
        super().__init__(values)

    @property
    def _goal(self) -> Goal | None:
        return Goal(*self._goal_fields) if self._goal_fields else None

    def best(
        self, mode: Literal["min", "max"] | None = None, key: str | int | Callable[[_T], Any] | None = None
    ) -> Trial[_T]:
        """Return the best trial by the sweep's goal, or else the one with the "min" or "max" score.

        `key` picks the score: a key of dict values, a reported metric, a position, or a function of the value.
        Pruned trials, failures and NaN are left out.
        """
        return self.top(1, mode, key)[0]

    def top(
        self,
        n: int,
        mode: Literal["min", "max"] | None = None,
        key: str | int | Callable[[_T], Any] | None = None,
    ) -> list[Trial[_T]]:
        """Return the best `n` trials, or as many as there are, best first. They are ranked as in `best`."""
        whole("n", n)
        key = self._key(key)
        if (mode := mode or self._mode_of(key)) is None:
            goal = (
                f"the goal is {self._goal.name!r}, and this is another key"
                if self._goal
                else "it has no goal"
            )
            raise ValueError(f"give the mode, 'min' or 'max': the sweep cannot tell, since {goal}")
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max'; got {mode!r}")
        return ranked(self.trials, mode, key)[:n]

    def _key(self, key: Key) -> Key:
        return self._goal.name if key is None and self._goal else key

    def _mode_of(self, key: Key) -> Mode | None:
        """The goal says nothing of another key: an accuracy is not to be minimized because the loss is."""
        return self._goal.mode if self._goal and key == self._goal.name else None

    def mean_over(self, *names: str, key: str | int | Callable[[_T], Any] | None = None) -> Any:
        """Return a DataFrame of `mean`, `std` and `count`, indexed by the other parameters that vary.

        The score is the goal, or `key` as in `best`. For the goal, the best setting comes first.
        """
        from .frames import frame_of_means

        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f'mean_over() takes the names of parameters, such as "seed"; got {brief(names)}')
        key = self._key(key)
        return frame_of_means(self.trials, names, key, self._mode_of(key))

    def to_pandas(self) -> Any:
        """Return a DataFrame with a row for each trial: parameters, value, metrics, and how it ran."""
        from .frames import frame

        return frame(self.trials)

    def plot(self, ax: Any = None) -> Any:
        """Draw which trial ran where and when, with failures and retries. Returns the matplotlib Axes."""
        from .timeline import plot

        return plot(self.trials, ax)

    def curves(self) -> Any:
        """Return a DataFrame with a row for each report: `trial`, the parameters, the metrics, `attempt`, `time`."""
        from .frames import frame_of_reports

        return frame_of_reports(self.trials)

    def plot_curves(self, metric: str, x: str | None = None, ax: Any = None, top: int | None = None) -> Any:
        """Draw a line for each trial: `metric` against the metric `x`, or against the report's number.

        The `top` best by the sweep's goal are in colour, and the rest in grey; a large sweep has 8 by default.
        Where a retry went over the same ground again, only the retry is drawn. Returns the matplotlib Axes.
        """
        from .curves import plot_curves

        return plot_curves(self.trials, metric, x, ax, top if top is None else whole("top", top), self._goal)

    def plot_params(self, key: str | int | Callable[[_T], Any] | None = None) -> Any:
        """Draw the goal, or `key` as in `best`, against each parameter that varies. Returns the matplotlib Figure."""
        from .scatter import plot_params

        key = self._key(key)
        return plot_params(self.trials, key, self._mode_of(key))

    def __repr__(self) -> str:
        if len(self) <= _FULL_ITEMS:
            with contextlib.suppress(Exception):  # a value's own repr may raise
                if len(text := super().__repr__()) <= _FULL_TEXT:
                    is_marked = any(trial.outdated or trial.pruned for trial in self.trials)
                    return f"{text} ({self._summary()})" if is_marked else text
        shown = [brief(value) for value in self[:10]]
        if len(self) > 10:
            shown[5:] = ["...", *map(brief, self[-3:])]
        return f"[{', '.join(shown)}] ({self._summary()})"

    def _repr_html_(self) -> str:
        from .table import html

        return html(self.trials, self._summary(), self._goal)

    def _summary(self) -> str:
        others = (f"{number} {name}" for name, number in totals(self.trials).items() if name != "ok")
        return ", ".join([count(len(self.trials), "trial"), *others])


@public
class SweepError(IsolateError):
    """Some trials failed. `results` holds everything, the successes too."""

    results: Results
