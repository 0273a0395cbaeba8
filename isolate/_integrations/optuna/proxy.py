"""In a worker: stand-ins for the trial and its study, which pass every use on to the caller.

They subclass Optuna's classes, because its artifact functions and its integrations test for those.
"""

from __future__ import annotations

import functools
import inspect
import pickle
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import optuna

from isolate import _context
from isolate._errors import PACKAGE_FOLDER, IsolateError

from . import relay

Path = tuple[int | str, ...]  # a trial's number or STUDY, then attribute names
STUDY = "study"
_thread = threading.local()


class Action(NamedTuple):
    verb: Literal["get", "set", "call", "pickle", "begin", "end", "caught"]
    path: Path = ()
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None


class Reply(NamedTuple):
    """A `value`; an `error` to raise; a `method` to call; a `choice` by position; or an object that stays."""

    kind: Literal["value", "error", "method", "choice", "study", "object"]
    content: Any = None
    warned: tuple[tuple[type[Warning], str], ...] = ()


def send(action: Action) -> Any:
    _thread.sending = True
    try:
        reply: Reply = relay.ask(action)
    finally:
        _thread.sending = False
    for category, text in reply.warned:
        warnings.warn(text, category, stacklevel=_users_level())
    match reply.kind:
        case "error":
            raise reply.content
        case "method":
            return functools.partial(_call, action.path)
        case "choice":
            return action.args[1][reply.content]
        case "study":
            return Study()
        case "object":
            return Remote(action.path, reply.content)
    return reply.content


def _users_level() -> int:
    level, frame = 0, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        level, frame = level + 1, frame.f_back
    return level


def _call(path: Path, /, *args: Any, **kwargs: Any) -> Any:
    return send(Action("call", path, args, kwargs))


class StandIn:
    """Has no state but the way to the real object, so a copy of it is the same object."""

    isolate_path: Path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "isolate_path":
            raise AttributeError(name)
        return send(Action("get", (*self.isolate_path, name)))

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self

    __copy__ = __deepcopy__


class _Shared(StandIn):
    """Something that all trials have in common."""

    def __setattr__(self, name: str, value: Any) -> None:
        send(Action("set", (*self.isolate_path, name), (value,)))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if getattr(_thread, "sending", False):
            return _Shared, (), {"isolate_path": self.isolate_path}
        # An objective that saves its study as a checkpoint must save the real one.
        return pickle.loads, (send(Action("pickle", self.isolate_path)),)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Remote(_Shared):
    """The storage, the sampler or the pruner."""

    isolate_class: type

    def __init__(self, path: Path, kind: type) -> None:
        vars(self).update(isolate_path=path, isolate_class=kind)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.isolate_class  # for isinstance


def _forwarding(cls: type) -> Any:
    """Forward each method and property of the Optuna base class, whichever this version has."""
    for name, member in vars(cls.__bases__[-1]).items():
        if name.startswith("__") or name in vars(cls):
            continue
        if isinstance(member, property):
            setattr(cls, name, _property(name))
        elif inspect.isfunction(member):
            setattr(cls, name, functools.wraps(member)(_method(name)))
    return cls


def _property(name: str) -> property:
    return property(lambda self: send(Action("get", (*self.isolate_path, name))))


def _method(name: str) -> Callable[..., Any]:
    def forward(self: StandIn, /, *args: Any, **kwargs: Any) -> Any:
        return _call((*self.isolate_path, name), *args, **kwargs)

    return forward


@_forwarding
class Study(_Shared, optuna.Study):  # type: ignore[misc]
    isolate_path = (STUDY,)

    def __init__(self) -> None:
        pass

    def ask(self, *args: Any, **kwargs: Any) -> Any:
        raise IsolateError("an isolated trial cannot ask its study for another one: use enqueue_trial")


@_forwarding
class Trial(StandIn, optuna.Trial):  # type: ignore[misc]
    def __init__(self, number: int) -> None:  # not Optuna's, which would start the sampler on it again
        self.isolate_path = (number,)
        self.study = Study()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _arrive, (self.number, relay.for_child())

    @property
    def number(self) -> Any:
        return self.isolate_path[0]

    def suggest_categorical(self, name: str, choices: Any) -> Any:
        return _call((*self.isolate_path, "suggest_categorical"), name, tuple(choices))

    def report(self, value: Any, step: Any) -> None:
        value, step = _cast(float, "value", value), _cast(int, "step", step)
        action = Action("call", (*self.isolate_path, "report"), (value, step), {})
        # Lightning's callback repeats in the trial what its ranks reported, since a real trial would miss it.
        if action not in relay.reported:
            send(action)
        _context.report(value=value, step=step)

    if hasattr(optuna.Trial, "set_constraint"):

        def set_constraint(self, key: str, value: Any) -> None:
            _call((*self.isolate_path, "set_constraint"), key, _cast(float, "value", value))


def _arrive(number: int, address: str | None) -> Any:
    relay.use(address)
    return Trial(number)


def _cast(kind: type, name: str, value: Any) -> Any:
    """Make a number of it here: it may be a tensor on a GPU, which the caller must not touch."""
    try:
        return kind(detached(value))
    except (TypeError, ValueError):
        raise TypeError(f"`{name}` must be one {kind.__name__}; got {type(value).__name__}") from None


def detached(value: Any) -> Any:
    return value.detach() if getattr(value, "requires_grad", False) is True else value
