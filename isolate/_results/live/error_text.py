"""Errors for someone who reads the log next morning."""

from __future__ import annotations

import linecache
import os
import pickle
import re
import weakref
from typing import Any

from isolate._engine.events import Failure, Hung, Outcome
from isolate._errors import PACKAGE_FOLDER, TrialCancelled, TrialCrashed, TrialError
from isolate._text import count, duration, escaped, indent, keywords, printable, shorten

from .failure_sites import THREAD, place_of, with_cells

_FRAME = re.compile(r'  File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)')
_GUESSES = (
    (
        r"rendezvous\.py|in init_process_group|in _create_c10d_store|in _store_based_barrier",
        "a rendezvous is waiting for a rank that never joined. Every rank must call init_process_group, "
        "with no rank or world_size of its own; ranks= starts them all.",
    ),
    (r"distributed_c10d\.py", "a collective operation is waiting for a rank that has not reached it."),
    (r"utils.data.dataloader\.py", "a DataLoader is waiting for its workers."),
    (
        r'queues?\.py", line \d+ in (get|put|join)|\.get\(\)',
        "a thread is blocked on a queue that nobody serves.",
    ),
    (
        r"\.acquire\(|(?i:with .*(lock|mutex|semaphore))",
        "a thread is blocked on a lock that is never released.",
    ),
    (r"subprocess\.py|popen_fork\.py", "it is waiting for a child process."),
    (r"(socket|ssl)\.py", "it is waiting on a network connection."),
)
_WAITING = re.compile(r'threading\.py", line \d+ in (wait|join)')


def error_for(outcome: Outcome, params: Any, log: str | None, shown: Any = None) -> TrialError:
    """`shown` are the parameters in the order for the text, if that is not their own."""
    failure = outcome.failure
    assert failure
    heading = title(outcome.trial, params if shown is None else shown)
    lines = [f"{heading} {printable(failure.cause)}", *_whereabouts(outcome)]
    lines += details(failure)
    if log and failure.kind is not TrialCancelled:
        lines.append(f"Full output: {escaped(log)}")
    error = failure.kind("\n".join(lines), outcome.trial, params, summary(failure))
    error.raised_by_function, error.place = failure.raised_by_function, place_of(failure)
    if failure.code is not None:
        error.signal, error.exit_code = (-failure.code, None) if failure.code < 0 else (None, failure.code)
    error.__cause__ = _rebuilt(failure.exception, error) if failure.exception else None
    return error


def _whereabouts(outcome: Outcome) -> list[str]:
    if not outcome.history:
        return []
    last, attempts = outcome.history[-1], len(outcome.history)
    where = outcome.where or (f"GPU {','.join(map(str, last.indices))}" if last.gpus else "the CPU")
    # The number is CUDA's, as the caller sees it; only the UUID is sure to match nvidia-smi.
    uuids = f" ({', '.join(last.gpus)})" if last.gpus else ""
    subject = f"The last of {count(attempts, 'attempt')}" if attempts > 1 else "It"
    how_long = f" for {duration(last.seconds)}" if last.seconds else ""
    return [f"{subject} ran{how_long} on {where}{uuids}."]


def title(trial: int, params: Any) -> str:
    shown = keywords(params)
    return f"Trial {trial} ({shown})" if shown else f"Trial {trial}"


def summary(failure: Failure) -> str:
    """Return the cause's first line, and the next ones for as long as a colon leads on to them."""
    lines = [line for line in map(str.strip, printable(failure.cause).split("\n")) if line]
    taken = next((number for number, line in enumerate(lines, 1) if not line.endswith(":")), len(lines))
    return shorten(" ".join(lines[:taken]) + (" ..." if lines[taken:] else ""), 300)


def details(failure: Failure) -> list[str]:
    lines = [printable(failure.advice)] if failure.advice else []
    if failure.traceback:
        lines.append(indent(with_cells(printable(failure.traceback))))
    if any(failure.stacks):
        lines += _stack_report(failure.stacks, guess=failure.kind is not TrialCrashed)
    if failure.output.strip():
        lines += ["Last output:", indent(failure.output)]
    return lines


def hang_warning(hung: Hung, params: Any) -> str:
    first = f"{title(hung.trial, params)} on {hung.where} {hung.why}."
    advice = "It is left running. stall_timeout= or trial_timeout= would end such a trial."
    return "\n".join([f"{first} {advice}", *_stack_report(hung.stacks, guess=True)])


def _stack_report(by_rank: tuple[str, ...], guess: bool) -> list[str]:
    """Add source lines to faulthandler's text, drop our own frames, and guess from the innermost ones."""
    shown: list[str] = []
    ranks: list[list[list[str]]] = [[] for _ in by_rank]  # the innermost frames of each rank's threads
    for rank, (stacks, threads) in enumerate(zip(by_rank, ranks, strict=True)):
        if len(by_rank) > 1 and any(by_rank):
            shown.append(f"Rank {rank}:")
        for line in _main_thread_first(printable(stacks)).splitlines():
            if not (frame := _FRAME.fullmatch(line)):
                if line.startswith(("Thread ", "Current thread ", "Stack (")):
                    threads.append([])
                if not line.startswith("Extension modules:"):
                    shown.append(line)
            elif not _is_ours(frame):
                source = linecache.getline(frame["file"], int(frame["line"])).strip()
                shown += [line, f"    {source}"] if source else [line]
                if threads and len(thread := threads[-1]) < 5:
                    # Every wait in threading.py acquires a lock, which says nothing about the user's locks.
                    bare = thread or os.path.basename(frame["file"]) == "threading.py"
                    thread.append(line if bare else f"{line}\n{source}")
    if not any(ranks):
        return [line for line in shown if line] or ["Its stack could not be read."]
    cause = next(filter(None, map(_guess, ranks)), None) if guess else None
    lines = [f"Likely cause (a guess): {cause}"] if cause else []
    return [*lines, "Stack of every thread:", indent(with_cells("\n".join(shown)))]


def _is_ours(frame: re.Match[str]) -> bool:
    is_entry = frame["file"] == "<string>" and frame["function"] == "<module>"
    return is_entry or frame["file"].startswith(PACKAGE_FOLDER)


def _main_thread_first(stacks: str) -> str:
    heading, *threads = THREAD.split(stacks)
    return heading + "\n\n".join(thread.partition("\n\n")[0].rstrip() for thread in reversed(threads))


def _guess(threads: list[list[str]]) -> str | None:
    """Go by the main thread, which comes first: libraries keep helpers that wait all the time."""
    texts = ["\n".join(thread) for thread in threads]
    waiting = bool(texts and _WAITING.search(texts[0]))
    for evidence in texts if waiting else texts[:1]:
        for pattern, cause in _GUESSES:
            if re.search(pattern, evidence):
                return cause
    return "it is waiting for another thread, or for an event." if waiting else None


def _rebuilt(data: bytes, owner: TrialError) -> BaseException | None:
    # A rebuilt traceback's frames link to their callers, and would keep the whole sweep and its data
    # alive for as long as the error. The frame of a suspended generator has no caller.
    loader = (pickle.loads(blob) for blob in [data])
    try:
        error = next(loader)
    except Exception:  # its type, text and traceback are in our message all the same
        return None
    weakref.finalize(owner, loader.close).atexit = False
    return error if isinstance(error, BaseException) else None
