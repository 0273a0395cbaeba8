"""What `debug` needs, besides the parameters, to run a trial again.

Trials, their errors and the records keep it as a plain tuple that JSON can hold. It is stored, so new
fields go at the end, with defaults.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from isolate._api.options import Options

DEFAULT_HASH_SEED = "1"  # what trials get as PYTHONHASHSEED
Stored = Sequence[Any]
CallForm = Literal["keywords", "argument", "arguments", "objective"]


class Replay(NamedTuple):
    call: CallForm  # how the function got the parameters
    seed: int | None
    random: Mapping[str, int]  # what seeds follow where there is no `seed=`
    fixed: Sequence[str]  # the names in `fixed=`
    set_up: Sequence[str]  # the options that prepared its process
    attempt: int = 1
    failures: int = 0
    memory_limit: int | None = None
    rank: int = 0  # the one that failed
    world_size: int = 1
    number: int | None = None  # the one it ran under; a resumed trial has its place in the latest grid
    hash_seed: str | None = None
    is_typed: bool = False  # its parameters are a command line's words, so a number among them is text


class Replays:
    """Describes the calls of one sweep. They share what they have in common, since there may be millions."""

    def __init__(self, options: Options, random: Mapping[str, int], objective: bool, is_typed: bool) -> None:
        self._random, self._objective, self._is_typed = random, objective, is_typed
        hash_seed = options.env.get("PYTHONHASHSEED", os.environ.get("PYTHONHASHSEED")) or ""
        self._hash_seed = hash_seed if hash_seed.isdigit() else DEFAULT_HASH_SEED
        self._fixed = tuple(options.fixed)
        self._set_up = tuple(name for name in ("initializer", "env") if getattr(options, name))

    def of(
        self, params: Any, args: Sequence[Any], seed: int | None, random: Mapping[str, int] | None
    ) -> Replay:
        """`random` is None unless the call has a state of its own."""
        call: CallForm
        if self._objective:
            call = "objective"
        elif len(args) == 1 and args[0] is params:
            call = "argument"
        else:
            call = "keywords" if isinstance(params, Mapping) else "arguments"
        if seed is not None:
            random = {}
        elif random is None:
            random = self._random
        return Replay(
            call, seed, random, self._fixed, self._set_up, hash_seed=self._hash_seed, is_typed=self._is_typed
        )


def completed(
    replay: Replay | None,
    attempt: int,
    failures: int,
    memory_limit: int | None,
    rank: int,
    world_size: int,
    number: int,
) -> Stored | None:
    """Add what the trial's last attempt was given."""
    if replay is None:
        return None
    whole = replay._replace(
        attempt=attempt,
        failures=failures,
        memory_limit=memory_limit,
        rank=rank,
        world_size=world_size,
        number=number,
    )
    return tuple(whole)


def has_typed_parameters(trials: Iterable[Any]) -> bool:
    return next((Replay(*trial.replay).is_typed for trial in trials if trial.replay), False)


def attach(trial: Any) -> None:
    """Let a trial's error stand for it. The trial itself would make a cycle, which pickles badly."""
    if trial.error is not None and trial.replay:
        vars(trial.error)["_replay"] = facts_of(trial)


def facts_of(holder: Any) -> tuple[Stored | None, tuple[str, ...], Any]:
    """Return the replay, the GPUs and the folder of a trial, or of an error's."""
    if isinstance(holder, BaseException):
        return getattr(holder, "_replay", (None, (), None))
    return holder.replay, holder.gpus, holder.directory
