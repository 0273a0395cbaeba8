"""What a sweep gives back."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

from isolate._errors import IsolateError, TrialCancelled, TrialError
from isolate._public import public
from isolate._text import brief, count, keywords, suggestion

from .replay import Replay, Stored, attach
from .reports import as_dicts, unpack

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
    """Whether an Optuna objective ended it with `TrialPruned`."""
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

    def __init__(self, trials: Iterable[Trial[_T]] = ()) -> None:
        self.trials = list(trials)
        values: Any = (trial.value if trial.error is None else trial.error for trial in self.trials)
        super().__init__(values)

    def best(
        self, mode: Literal["min", "max"], key: str | int | Callable[[_T], Any] | None = None
    ) -> Trial[_T]:
        """Return the trial with the lowest or highest value, skipping failures and NaN.

        `key` picks the score from a value: a key of dict values, or a function of the value.
        """
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max'; got {mode!r}")
        scored = [(_score(trial, key), trial) for trial in self.trials if trial.ok]
        scored = [(score, trial) for score, trial in scored if score is not None and score == score]
        if not scored:
            raise ValueError(f"there is no best trial: none of the {len(self.trials)} returned a number")
        return (min if mode == "min" else max)(scored, key=lambda pair: pair[0])[1]

    def to_pandas(self) -> Any:
        """Return a DataFrame with a row for each trial: parameters, value, metrics, and how it ran."""
        from .table import frame

        return frame(self.trials)

    def plot(self, ax: Any = None) -> Any:
        """Draw which trial ran where and when, with failures and retries. Returns the matplotlib Axes."""
        from .timeline import plot

        return plot(self.trials, ax)

    def curves(self) -> Any:
        """Return a DataFrame with a row for each report: `trial`, the parameters, the metrics, `attempt`, `time`."""
        from .curves import curves

        return curves(self.trials)

    def plot_curves(self, metric: str, x: str | None = None, ax: Any = None) -> Any:
        """Draw a line for each trial: `metric` against the metric `x`, or against the report's number.

        Where a retry went over the same ground again, only the retry is drawn. Returns the matplotlib Axes.
        """
        from .curves import plot_curves

        return plot_curves(self.trials, metric, x, ax)

    def __repr__(self) -> str:
        if len(self) <= _FULL_ITEMS:
            with contextlib.suppress(Exception):  # a value's own repr may raise
                if len(text := super().__repr__()) <= _FULL_TEXT:
                    is_outdated = any(trial.outdated for trial in self.trials)
                    return f"{text} ({self._summary()})" if is_outdated else text
        shown = [brief(value) for value in self[:10]]
        if len(self) > 10:
            shown[5:] = ["...", *map(brief, self[-3:])]
        return f"[{', '.join(shown)}] ({self._summary()})"

    def _repr_html_(self) -> str:
        from .table import html

        return html(self.trials, self._summary())

    def _summary(self) -> str:
        errors = [trial.error for trial in self.trials if trial.error is not None]
        cancelled = sum(isinstance(error, TrialCancelled) for error in errors)
        outdated = sum(trial.outdated for trial in self.trials)
        counts = {"failed": len(errors) - cancelled, "cancelled": cancelled, "outdated": outdated}
        return ", ".join(
            [count(len(self.trials), "trial"), *(f"{n} {name}" for name, n in counts.items() if n)]
        )


@public
class SweepError(IsolateError):
    """Some trials failed. `results` holds everything, the successes too."""

    results: Results


def _score(trial: Trial, key: str | int | Callable[[Any], Any] | None) -> Any:
    value = trial.value
    if value is None:
        return None
    if key is None:
        if isinstance(value, Mapping):
            raise TypeError(f"the values are dicts, so best() needs key=, one of {brief(list(value))}")
        if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
            raise TypeError(
                f"trial {trial.index} returned {brief(value)}, not a number, so best() needs key=: "
                "a position in the value, or a function of it"
            )
        return value
    if callable(key):
        return key(value)
    if isinstance(value, Mapping) and key not in value:
        raise KeyError(f"trial {trial.index} returned no {key!r}.{suggestion(str(key), map(str, value))}")
    try:
        return value[key]
    except (TypeError, IndexError):
        raise TypeError(
            f"key={key!r} does not apply to trial {trial.index}'s value, {brief(value)}"
        ) from None
