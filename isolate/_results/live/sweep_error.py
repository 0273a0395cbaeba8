"""The error of a sweep in which trials failed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from isolate._engine.events import Aborted
from isolate._errors import TrialCancelled, TrialCrashed, TrialError, TrialFailed, TrialTimeout
from isolate._external import External
from isolate._results.replay import Replay
from isolate._results.results import Results, SweepError
from isolate._state.text.code import name_of
from isolate._text import count

_MOST_CAUSES = 10


def sweep_error(
    results: Results[Any], fn: Any, aborted: Aborted | None, hint: str | None, *, is_last: bool = True
) -> SweepError:
    """`is_last` is whether `last_results()` returns these results."""
    errors = [trial.error for trial in results.trials if trial.error]
    failures = [error for error in errors if not isinstance(error, TrialCancelled)]
    if aborted:
        lines = [f"The sweep was given up, because {aborted.reason}."]
        first = [error for error in failures if error.index == aborted.trial] or failures[-1:]
        failures = [error for error in failures if error.summary != first[0].summary]  # one error says it
    else:
        lines, first = [f"{len(failures)} of {count(len(results), 'trial')} failed."], failures[:1]
    if len(errors) < len(results):
        lines[0] += " The finished results are in this error's .results, and in isolate.last_results()."
    lines += [f"\n{error}" for error in first]
    lines += other_failures([error for error in failures if error not in first])
    lines += [f"\n{hint}"] if hint else []
    lines += debug_advice(results, fn, "isolate.last_results()" if is_last else "error.results")
    error = SweepError("\n".join(lines))
    error.results = results
    return error


def other_failures(failures: list[TrialError]) -> Iterator[str]:
    """List the causes. Those that differ only in their text must not crowd out one with a place of its own."""
    causes: dict[tuple[str, str], list[int]] = {}
    for failure in failures:
        causes.setdefault((failure.summary, failure.place), []).append(failure.index)
    shown = set({cause[1]: cause for cause in reversed(causes)}.values())
    shown.update([cause for cause in causes if cause not in shown][: max(_MOST_CAUSES - len(shown), 0)])
    yield from ["\nOther failures:"] if causes else []
    for (summary, place), indices in causes.items():
        if (summary, place) in shown:
            listed = ", ".join(map(str, indices[:8])) + (", ..." if indices[8:] else "")
            yield f"  {'Trials' if indices[1:] else 'Trial'} {listed}: {summary}"
            yield from [f"    at {place}"] if place else []
    if left_out := len(causes) - len(shown):
        yield f"  and {count(left_out, 'other cause')}"


def debug_advice(results: Results[Any], fn: Any, holder: str) -> list[str]:
    """Spell out the call of `debug` for a trial that got as far as its function. A crash would be the caller's too."""
    ran = [
        (isinstance(error, TrialCrashed), not error.raised_by_function, position)
        for position, trial in enumerate(results.trials)
        if trial.replay
        and trial.duration
        and (error := trial.error)
        and not isinstance(error, TrialCancelled)
        if error.raised_by_function or not isinstance(error, TrialFailed)
    ]
    if not ran or isinstance(fn, External):
        return []
    crashed, _, position = min(ran)
    trial, name = results.trials[position], name_of(fn)
    fixed = ", fixed=..." if trial.replay and Replay(*trial.replay).fixed else ""
    call = f"isolate.debug({name if name.isidentifier() else 'fn'}, {holder}.trials[{position}]{fixed})"
    why = "which its crash may end" if crashed else "where pdb and %debug work"
    if isinstance(trial.error, TrialTimeout):
        why += ", but with no timeout (Ctrl-C ends it)"
    return [f"\nTo run trial {trial.index} again in this process, {why}:\n    {call}"]
