"""What NVML's list of a GPU's processes can be trusted for."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Mapping

import psutil

from . import nvml

_PROOF = 3  # new pids in a row that are this machine's; one of another namespace can match by chance


class Listing:
    """In a container NVML may list the host's pids, or no sizes. Under MPS it also lists the server."""

    def __init__(self) -> None:
        self.held: dict[int, int] = {}  # bytes by pid, without the server
        self.lineages: dict[int, set[int]] = {}
        self._is_server: dict[int, bool] = {}
        self._newcomers: deque[bool] = deque([False], maxlen=_PROOF)

    def update(self, listed: Mapping[int, int]) -> None:
        new = sorted(listed.keys() - self._is_server.keys())
        self._is_server = {
            pid: nvml.is_mps_server(pid) if pid in new else self._is_server[pid] for pid in listed
        }
        self.held = {pid: size for pid, size in listed.items() if not self._is_server[pid]}
        known = self.lineages  # on Windows each step of a walk lists all processes
        self.lineages = {pid: known[pid] if pid in known else lineage(pid) for pid in self.held}
        self._newcomers.extend(self._is_known(pid) for pid in new if pid in self.held)

    @property
    def has_mps(self) -> bool:
        return any(self._is_server.values())

    @property
    def is_reliable(self) -> bool:
        return all(self._newcomers) or (bool(self.held) and all(map(self._is_known, self.held)))

    def _is_known(self, pid: int) -> bool:
        return bool(self.held[pid] and self.lineages[pid])


def lineage(pid: int) -> set[int]:
    """Return the process and its ancestors; nothing for a pid of another namespace."""
    found: set[int] = set()
    with contextlib.suppress(psutil.Error, OverflowError):
        while pid > 1 and pid not in found:
            parent = psutil.Process(pid).ppid()
            found.add(pid)
            pid = parent
    return found
