"""In a worker: passing on the Optuna calls of processes that it spawns, such as the ranks of `ddp_spawn`."""

from __future__ import annotations

import contextlib
import multiprocessing
import pickle
import threading
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.context import get_spawning_popen
from typing import Any

from isolate import _context
from isolate._errors import IsolateError
from isolate._state.pickles import pickling

reported: list[Any] = []  # the children's calls of `report`
_listener: Listener | None = None
_address: str | None = None  # in a child: the worker's


def ask(action: Any) -> Any:
    """Get the caller's reply, from a worker or from a child of one."""
    if _context.worker:
        return _context.worker.ask(action)
    if _address is None:
        raise IsolateError("this stands in for an Optuna trial or study, and works only inside its trial")
    with Client(_address, authkey=multiprocessing.current_process().authkey) as connection:
        connection.send_bytes(pickling.dumps(action))
        reply = pickle.loads(connection.recv_bytes())
    if isinstance(reply, Exception):
        raise reply
    return reply


def for_child() -> str | None:
    """Return where to reach this worker, if the trial is being pickled for a process that it spawns."""
    global _listener
    if get_spawning_popen() is None or _context.worker is None:
        return _address
    if _listener is None:
        _listener = Listener(backlog=64, authkey=multiprocessing.current_process().authkey)
        threading.Thread(target=_serve, args=(_listener,), name="isolate-relay", daemon=True).start()
    return str(_listener.address)


def use(address: str | None) -> None:
    global _address
    _address = address or _address


def _serve(listener: Listener) -> None:
    while True:
        # A child may be killed at any point of its call.
        with contextlib.suppress(ConnectionError, EOFError, multiprocessing.AuthenticationError):
            _pass_on(listener.accept())


def _pass_on(connection: Connection) -> None:
    with connection:
        data = connection.recv_bytes()
        try:
            reply = pickling.dumps(ask(action := pickle.loads(data)))
            if action.path[1:] == ("report",):
                reported.append(action)
        except Exception as error:
            reply = pickling.dumps(error)
        connection.send_bytes(reply)
