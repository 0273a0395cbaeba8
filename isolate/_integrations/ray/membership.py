"""Which nodes of a Ray cluster to hold, and how much of each."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from isolate._api.options import Options
from isolate._errors import DeviceError, IsolateError
from isolate._system.stopwatch import Stopwatch
from isolate._text import count
from isolate._workers.protocol import Notice

from .connection import Connection, Grant, connected_ray

_PATIENCE = 60.0  # for a node to join when none is left
_INTERVAL = 0.5
_PLACING_LIMIT = 15.0  # then what Ray has free is looked at again; doubled each time, for slow starters
_MAX_DEATHS = 3  # of actors on one node
_QUIET = 2.0  # what the previous sweep held takes a moment to show as free


class Membership:
    """Keeps a connection to every node that has something to offer. Raises DeviceError if none ever could."""

    def __init__(
        self, options: Options, connect: Callable[[Grant], Connection], tell: Callable[[Notice], None]
    ) -> None:
        self._connections: dict[str, Connection] = {}  # by node id, like the rest
        self._problems: dict[str, str] = {}  # by name: nodes that are passed over for good
        self.patience = math.inf  # for as long as some node is busy or starting, and may yet be had
        self._options = options
        self._connect = connect
        self._tell = tell
        self._names: dict[str, str] = {}
        self._deaths: Counter[str] = Counter()
        self._waits: Counter[str] = Counter()
        self._deadlines: dict[str, float] = {}
        self._most_gpus: dict[str, int] = {}
        self._stopwatch = Stopwatch()
        self._empty_since = self._stopwatch.read()
        self._reviewing = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="isolate-membership", daemon=True)
        nodes = _alive().values()
        self._on_gpus = options.devices != "cpu" and any(_total(node, "GPU") for node in nodes)
        self._resource, self._least = ("GPU", options.request.width) if self._on_gpus else ("CPU", 1)
        self._widest = self._least
        self._widening: dict[str, float] = {}  # until when a node that we let go is worth only a wider grant
        self._require(self._least)

    def expect(self, width: int) -> None:
        if self._on_gpus and width > self._widest:
            self._require(width)
            self._widest = max(self._widest, width)

    def _require(self, amount: int) -> None:
        if (most := max((_total(node, self._resource) for node in _alive().values()), default=0)) < amount:
            raise DeviceError(
                f"A trial needs {count(amount, self._resource)} on one machine, but the largest node "
                f"of the Ray cluster has {most}."
            )

    def let_go(self, connection: Connection) -> None:
        """Give back a grant that is `too_narrow`, to take a wider one."""
        with self._reviewing:
            if self._connections.get(connection.grant.node_id) is connection:
                del self._connections[connection.grant.node_id]
                self._widening[connection.grant.node_id] = self._stopwatch.read() + _PLACING_LIMIT
        connection.kill("a trial needs more of its GPUs")

    def start(self) -> None:
        self._review()
        self._thread.start()

    def held(self) -> set[Connection]:
        with self._reviewing:
            return set(self._connections.values())

    def check(self) -> None:
        """Raise DeviceError if every node has been tried, and none is of use."""
        with self._reviewing:
            if self._problems and not self._connections and self.patience < math.inf:
                listing = "".join(f"\n  {name}: {problem}." for name, problem in self._problems.items())
                raise DeviceError(f"No node of the Ray cluster can run trials:{listing}")

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(1)
        self.patience = 0.0

    def _watch(self) -> None:
        while not self._stopped.wait(_INTERVAL):
            try:
                self._review()
            except IsolateError as error:  # the user has shut Ray down
                self.patience = 0.0
                for connection in self.held():
                    connection.kill(str(error))
            except Exception:  # Ray's head is out of reach; the connections find out if for good
                self.patience = _PATIENCE

    def _review(self) -> None:
        from ray._private.state import available_resources_per_node  # Ray has no public way to ask

        nodes, free = _alive(), available_resources_per_node()
        with self._reviewing:
            self._adjust(nodes, free, self._stopwatch.read())
            self._explain(self._stopwatch.read())

    def _adjust(
        self, nodes: Mapping[str, Mapping[str, Any]], free: Mapping[str, Mapping[str, float]], now: float
    ) -> None:
        for node_id, connection in list(self._connections.items()):
            if connection.problem:
                self._bury(connection)
            elif node_id not in nodes:
                connection.kill("it left the cluster")
            elif not connection.placed and now > self._deadlines[node_id]:
                self._withdraw(connection, free.get(node_id, {}))
        self._widen(free)
        wanted = [
            node_id
            for node_id, node in nodes.items()
            if _total(node, self._resource) >= self._least and self._name(node) not in self._problems
        ]
        for node_id in sorted(wanted, key=lambda node_id: -free.get(node_id, {}).get(self._resource, 0)):
            grant = (
                None if node_id in self._connections else self._grant(nodes[node_id], free.get(node_id, {}))
            )
            if grant and not self._stopped.is_set():
                self._deadlines[node_id] = now + _PLACING_LIMIT * 2 ** self._waits[node_id]
                self._connections[node_id] = self._connect(grant)
        working = {node_id for node_id, connection in self._connections.items() if connection.opened}
        self.patience = _PATIENCE if working.issuperset(wanted) else math.inf

    def _widen(self, free: Mapping[str, Mapping[str, float]]) -> None:
        """An actor's GPUs are fixed, so one that holds too few for the widest trial has to be replaced."""
        held = self._connections
        if self._on_gpus and not any(c.too_narrow or c.grant.gpus >= self._widest for c in held.values()):
            for node_id, connection in held.items():
                within_reach = connection.grant.gpus + int(free.get(node_id, {}).get("GPU", 0))
                if min(within_reach, self._most_gpus.get(node_id, within_reach)) >= self._widest:
                    connection.too_narrow = True
                    return

    def _explain(self, now: float) -> None:
        if any(
            connection.placed or (not self._waits and now < self._deadlines[i])
            for i, connection in self._connections.items()
        ):
            self._empty_since = now
        elif now - self._empty_since > _QUIET:
            self._empty_since = math.inf
            busy = (
                f"Waiting for a node with {count(self._least, 'free ' + self._resource)}. Other Ray work "
                "holds the cluster, which may be another sweep or an open Pool: see `ray status`."
            )
            gone = f"No node is left to run trials. Waiting up to {_PATIENCE:g} s for one to join."
            self._tell(Notice(busy if self.patience == math.inf else gone))

    def _name(self, node: Mapping[str, Any]) -> str:
        node_id, host = node["NodeID"], node["NodeManagerHostname"]
        taken = host in self._names.values()
        return self._names.setdefault(node_id, f"{host}-{node_id[:6]}" if taken else host)

    def _grant(self, node: Mapping[str, Any], free: Mapping[str, float]) -> Grant | None:
        o, node_id = self._options, node["NodeID"]
        cpus, gpus = int(free.get("CPU", 0)), 0
        held = [connection.grant for connection in self._connections.values()]
        if self._on_gpus:
            gpus = int(free.get("GPU", 0))
            gpus = min(gpus, self._most_gpus.get(node_id, gpus))
            # Unless some GPUs may turn out not to suit, those beyond n_jobs would only lie idle.
            if o.n_jobs and o.memory is None and "memory" not in o.by_point and o.devices != "free":
                gpus = min(
                    gpus, (o.n_jobs - sum(grant.gpus // self._widest for grant in held)) * self._widest
                )
            if gpus < (
                self._widest if self._stopwatch.read() < self._widening.get(node_id, 0) else self._least
            ):
                return None
            cpus = min(cpus, _total(node, "CPU") * gpus // _total(node, "GPU"))
        elif not cpus or (o.n_jobs and len(held) >= o.n_jobs):
            return None
        return Grant(node_id, self._name(node), cpus, gpus)

    def _withdraw(self, connection: Connection, free: Mapping[str, float]) -> None:
        """Drop a grant that Ray does not honour: someone else was quicker, or the free GPUs are fractions."""
        grant = connection.grant
        if free.get(self._resource, 0) < self._least:  # it is only slow to start, or next in line
            return
        if grant.gpus and free.get("GPU", 0) >= grant.gpus:
            self._most_gpus[grant.node_id] = max(self._least, grant.gpus - 1)
        self._waits[grant.node_id] += 1
        del self._connections[grant.node_id]
        connection.kill("Ray did not grant its resources")

    def _bury(self, connection: Connection) -> None:
        grant = connection.grant
        self._deaths[grant.node_id] += 1
        if connection.unfit or self._deaths[grant.node_id] >= _MAX_DEATHS:
            self._problems[grant.name] = connection.problem
            self._tell(Notice(f"Node {grant.name} is not used: {connection.problem}.", warning=True))
        del self._connections[grant.node_id]


def _alive() -> dict[str, Mapping[str, Any]]:
    return {node["NodeID"]: node for node in connected_ray().nodes() if node["Alive"]}


def _total(node: Mapping[str, Any], resource: str) -> int:
    return int(node["Resources"].get(resource, 0))
