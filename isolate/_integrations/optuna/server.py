"""In the caller: doing to the real trial what a worker does to its stand-in."""

from __future__ import annotations

import functools
import inspect
import pickle
import warnings
from collections.abc import Callable
from typing import Any

import optuna

from isolate._api.sweep.sweep import Asked
from isolate._errors import IsolateError, SerializationError
from isolate._state.pickles import pickling

from .proxy import STUDY, Action, Path, Reply, StandIn

_STAYING = (optuna.storages.BaseStorage, optuna.samplers.BaseSampler, optuna.pruners.BasePruner)
# Every rank runs the same code, so these would otherwise happen once for each.
_RANK_0_ONLY = ("report", "set_constraint", "enqueue_trial", "add_trial", "add_trials")


class Server:
    """Serves one attempt at a trial, in all its ranks. `begin` returns the trial for that attempt."""

    def __init__(
        self, study: Any, trial: Any, begin: Callable[[], Any], answer: Callable[[Asked, Any], None]
    ) -> None:
        self.begun = False
        self.caught = False  # the objective raised something in `catch`
        self._study, self._trial, self._begin, self._answer = study, trial, begin, answer
        self._decisions: list[Reply] = []  # rank 0's answers from should_prune
        self._heard: dict[int, int] = {}  # how many of those each other rank has had
        self._waiting: list[Asked] = []
        self._ended = False  # rank 0 has returned
        self._attributes: set[tuple[Path, str]] = set()  # those that rank 0 has set

    def serve(self, asked: Asked) -> None:
        try:
            action = pickle.loads(asked.data)
        except Exception as error:
            text = f"the study's process cannot rebuild this argument: {type(error).__name__}: {error}"
            return self._send(asked, Reply("error", SerializationError(text)))
        if not action.path:
            self._send(asked, Reply("value", self._note(action.verb)))
        elif action.verb == "call" and action.path[1:] == ("should_prune",):
            if asked.rank:
                self._waiting.append(asked)
            else:
                self._decisions.append(self._perform(action))
                self._send(asked, self._decisions[-1])
        else:
            self._send(asked, self._perform(action) if self._counts(asked.rank, action) else Reply("value"))
        self._share_decisions()

    def _note(self, verb: str) -> int:
        if verb == "begin" and not self.begun:
            self._trial, self.begun = self._begin(), True
        self.caught |= verb == "caught"
        self._ended |= verb == "end"
        return int(self._trial.number)

    def _counts(self, rank: int, action: Action) -> bool:
        if action.verb != "call" or len(action.path) != 2:
            return True
        if action.path[1] == "set_user_attr":
            key = action.path, str(action.args[0] if action.args else (action.kwargs or {}).get("key"))
            if not rank:
                self._attributes.add(key)
            return not rank or key not in self._attributes
        return not rank or action.path[1] not in _RANK_0_ONLY

    def _share_decisions(self) -> None:
        """Give each rank's k-th should_prune the answer to rank 0's k-th: the pruner's may have changed since."""
        for asked in list(self._waiting):
            turn = self._heard.get(asked.rank, 0)
            if turn < len(self._decisions) or self._ended:
                self._waiting.remove(asked)
                self._heard[asked.rank] = turn + 1
                late = Reply("value", False)
                self._send(asked, self._decisions[turn] if turn < len(self._decisions) else late)

    def _perform(self, action: Action) -> Reply:
        # The caller's filters apply first; what passes them is warned at the objective's own line.
        with warnings.catch_warnings(record=True) as caught:
            try:
                reply = self._apply(action)
            except Exception as error:
                reply = Reply("error", error)
        return Reply(reply.kind, reply.content, tuple((w.category, str(w.message)) for w in caught))

    def _apply(self, action: Action) -> Reply:
        args = [self._real(arg) for arg in action.args]
        if action.verb == "set":
            setattr(self._find(action.path[:-1]), str(action.path[-1]), args[0])
            return Reply("value")
        found = self._find(action.path)
        if action.verb == "call":
            value = found(*args, **{name: self._real(arg) for name, arg in (action.kwargs or {}).items()})
            if action.path[1:] == ("suggest_categorical",) and not pickling.is_plain(value, 0):
                return Reply("choice", args[1].index(value))  # the objective gets its own object, not a copy
            return Reply("value", value)
        if action.verb == "pickle":
            return Reply("value", pickle.dumps(found))
        if found is self._study:
            return Reply("study")
        if isinstance(found, _STAYING):
            return Reply("object", type(found))
        return Reply("method") if inspect.ismethod(found) else Reply("value", found)

    def _real(self, value: Any) -> Any:
        return self._find(value.isolate_path) if issubclass(type(value), StandIn) else value

    def _find(self, path: Path) -> Any:
        if path[0] not in (STUDY, self._trial.number):
            raise IsolateError(f"trial {path[0]} has ended, and was used from trial {self._trial.number}")
        root = self._study if path[0] == STUDY else self._trial
        return functools.reduce(getattr, map(str, path[1:]), root)

    def _send(self, asked: Asked, reply: Reply) -> None:
        try:
            self._answer(asked, reply)
        except SerializationError as problem:
            plain = IsolateError(repr(reply.content)) if reply.kind == "error" else None
            self._answer(asked, Reply("error", plain or SerializationError(str(problem))))
