"""A simulated NVIDIA machine for testing GPU placement and memory caps without a GPU.

    machine = Machine(tmp_path, cards=[16384, 16384, 8192])
    subprocess.run([sys.executable, "job.py"], env=machine.env())
    assert [context.card for context in machine.ledger()] == [1]

or, from a shell:

    python gpusim.py --cards 16384,16384 -- python job.py

Linux only. Needs the standard library and a C compiler. See README.md.
"""

from __future__ import annotations

import argparse
import fcntl
import hashlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

__all__ = ["MIB", "Card", "Context", "Event", "Machine", "build"]

MIB = 1 << 20

_SOURCES = Path(__file__).resolve().parent / "src"
_MAX_CARDS = 32
_MAX_SLICES = 64
_MAX_SLICES_PER_CARD = 7
# In the order of the enums in state.h.
_DRIVERS = ("ok", "mismatch", "no_cuda")
_PROCESS_INFO = ("full", "none", "no_memory", "foreign_pids", "zero_memory", "desktop")
_MPS_SERVER_MIB = 30  # as in state.h
_LEFTOVERS = ("lost-*", "time-[0-9]*", "terminated-*", "mps-*")
_COMPUTE_MODES = {"default": 0, "prohibited": 2, "exclusive": 3}
_PRELOADS = {major: f"libgpusim_cudart{major}.so" for major in (13, 12)}
# TensorFlow ignores every GPU unless it can open these, so stand-ins are provided.
_PLACEHOLDERS = (
    "libcublas.so.12",
    "libcublasLt.so.12",
    "libcudnn.so.9",
    "libcufft.so.11",
    "libcusolver.so.11",
    "libcusparse.so.12",
)


@dataclass(frozen=True)
class Card:
    """One simulated GPU."""

    mib: int
    name: str = "Simulated GPU"
    speed: int = 0
    """CUDA's default order, FASTEST_FIRST, puts higher numbers first."""
    reserved_mib: int = 0
    """Kept by the driver: part of NVML's total but not of CUDA's."""
    used_mib: int = 0
    """Held by someone outside the simulation."""
    utilization: int | None = 0
    """Percent caused outside the simulation, to which `client.work` adds. None: NVML gives none."""
    compute_mode: Literal["default", "exclusive", "prohibited"] = "default"
    mig: tuple[int, ...] = ()
    """Sizes of its MIG slices, in MiB. With any, only the slices can be used."""
    memory_info: bool = True
    """Whether NVML answers memory queries."""
    process_info: Literal["full", "none", "no_memory", "foreign_pids", "zero_memory", "desktop"] = "full"
    """NVML lists processes: fully, not at all, without sizes, by another namespace's pids, or with size 0."""
    mps: bool = False
    """Whether every process on it is a client of an MPS server."""
    capability: tuple[int, int] = (8, 0)
    """The compute capability that NVML gives. CUDA says 8.0 of every card."""
    garbled_name: bool = False
    """Whether NVML's name for it is not UTF-8."""

    def __post_init__(self) -> None:
        if self.mib <= 0 or min(self.reserved_mib, self.used_mib) < 0:
            raise ValueError("mib must be positive, reserved_mib and used_mib not negative")
        if self.reserved_mib + self.used_mib + self.mps * _MPS_SERVER_MIB > self.mib:
            raise ValueError("reserved_mib + used_mib exceeds the card's size")
        if not 0 <= (self.utilization or 0) <= 100:
            raise ValueError("utilization must be from 0 to 100, or None")
        if not (self.name.strip() and self.name.isprintable() and len(self.name.encode()) < 96):
            raise ValueError("name must be 1 to 95 bytes of printable text")
        if self.compute_mode not in _COMPUTE_MODES:
            raise ValueError(f"compute_mode must be one of {', '.join(_COMPUTE_MODES)}")
        if self.process_info not in _PROCESS_INFO:
            raise ValueError(f"process_info must be one of {', '.join(_PROCESS_INFO)}")
        if len(self.mig) > _MAX_SLICES_PER_CARD or any(size <= 0 for size in self.mig):
            raise ValueError(f"mig must be at most {_MAX_SLICES_PER_CARD} positive sizes")
        if self.mig and (self.used_mib or self.reserved_mib + sum(self.mig) > self.mib):
            raise ValueError("slices must fit in mib less reserved_mib, and exclude used_mib")


@dataclass(frozen=True)
class Context:
    """A CUDA context that some process opened. Byte counts include its overhead."""

    pid: int
    card: int
    """Index in PCI order, whatever the process itself called the card."""
    alive: bool
    bytes: int
    peak_bytes: int
    slice: int | None = None
    """Index in `Machine.slice_uuids`, if the context is on a MIG slice of the card."""


@dataclass(frozen=True)
class Event:
    """Something a process did.

    init: its first cuInit; detail is the CUDA_VISIBLE_DEVICES it saw, or "(unset)".
    oom: a card refused an allocation (a framework's own cap never gets this far).
    kernel: its first kernel launch.
    fault: it noticed that a client of MPS had died with work in flight.
    mps: the control program started a daemon, terminated a client or quit.
    """

    pid: int
    kind: str
    detail: str


class Machine:
    """Cards, in PCI order, shared by every process started with `env()`.

    Creating a machine clears any ledger, work and lost cards already in `directory`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        cards: Sequence[int | Card],
        *,
        context_mib: int = 500,
        context_seconds: float = 0.0,
        kernels: Literal["error", "skip"] = "error",
        driver: Literal["ok", "mismatch", "no_cuda"] = "ok",
        mps_control: bool = False,
    ) -> None:
        if len(cards) > _MAX_CARDS:
            raise ValueError(f"at most {_MAX_CARDS} cards are supported")
        if context_mib < 0:
            raise ValueError("context_mib must not be negative")
        if not 0 <= context_seconds <= 3600:
            raise ValueError("context_seconds must be from 0 to 3600")
        if kernels not in ("error", "skip"):
            raise ValueError("kernels must be 'error' or 'skip'")
        if driver not in _DRIVERS:
            raise ValueError(f"driver must be one of {', '.join(_DRIVERS)}")
        self.directory = Path(directory).resolve()
        self.cards = tuple(c if isinstance(c, Card) else Card(c) for c in cards)
        self.uuids = tuple(f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'gpusim {i}')}" for i in range(len(cards)))
        self._slices = [(index, size) for index, card in enumerate(self.cards) for size in card.mig]
        if len(self._slices) > _MAX_SLICES:
            raise ValueError(f"at most {_MAX_SLICES} MIG slices are supported")
        self.slice_uuids = tuple(
            f"MIG-{uuid.uuid5(uuid.NAMESPACE_OID, f'gpusim slice {i}')}" for i in range(len(self._slices))
        )
        lines = [
            f"{context_mib * MIB} {context_seconds * 1e6:.0f} {kernels == 'skip':d} {_DRIVERS.index(driver)}"
        ]
        lines += [_describe(card, index, self.uuids[index]) for index, card in enumerate(self.cards)]
        for (index, size), slice_uuid in zip(self._slices, self.slice_uuids, strict=True):
            card = self.cards[index]
            piece = replace(card, mib=size, reserved_mib=0, mig=(), name=f"{card.name} MIG {size}MiB")
            lines.append(_describe(piece, index, slice_uuid))
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "machine").write_text("\n".join(lines) + "\n", encoding="utf-8")
        (self.directory / "ledger").write_text("")
        (self.directory / "events").write_text("")
        for leftover in [file for pattern in _LEFTOVERS for file in self.directory.glob(pattern)]:
            leftover.unlink()
        self._programs = self.directory / "bin" if mps_control else None
        if self._programs:
            self._programs.mkdir(exist_ok=True)
            program = self._programs / "nvidia-cuda-mps-control"
            words = [sys.executable, "-I", "-S", str(_SOURCES / "mps_control.py"), str(self.directory)]
            program.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
            program.chmod(0o755)

    def lose(self, index: int) -> None:
        """Make a card fall off the bus, for running processes too.

        A process on the machine can do the same by creating the file $GPUSIM_DIR/lost-<index>.
        """
        if index not in range(len(self.cards)):
            raise ValueError(f"there is no card {index}")
        (self.directory / f"lost-{index}").touch()

    def env(self, base: Mapping[str, str] | None = None) -> dict[str, str]:
        """Return `base` (default: `os.environ`) with the simulator added, building it if needed.

        The loader reads these variables at exec, so they only affect new programs.
        """
        env = dict(os.environ if base is None else base)
        libraries = build()
        env["GPUSIM_DIR"] = str(self.directory)
        preloads = ":".join(str(libraries / name) for name in _PRELOADS.values())
        for name, first in (("LD_LIBRARY_PATH", libraries), ("LD_PRELOAD", preloads)):
            env[name] = f"{first}:{env[name]}" if env.get(name) else str(first)
        if self._programs:
            env["PATH"] = f"{self._programs}:{env.get('PATH', os.defpath)}"
        return env

    def ledger(self) -> list[Context]:
        """Return every context opened so far, oldest first, including those of dead processes."""
        with open(self.directory / "ledger") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            rows = [[int(field) for field in line.split()] for line in file]
            fcntl.flock(file, fcntl.LOCK_UN)
        contexts = []
        for pid, started, entry, is_open, size, peak in rows:
            alive = bool(is_open) and _start_time(pid) == started
            piece = entry - len(self.cards) if entry >= len(self.cards) else None
            card = entry if piece is None else self._slices[piece][0]
            contexts.append(Context(pid, card, alive, size if alive else 0, peak, piece))
        return contexts

    def events(self, kind: Literal["init", "oom", "kernel", "fault", "mps"] | None = None) -> list[Event]:
        """Return the events so far, oldest first."""
        text = (self.directory / "events").read_text(encoding="utf-8", errors="replace")
        fields = (line.split(" ", 2) for line in text.split("\n")[:-1])
        return [Event(int(pid), what, detail) for pid, what, detail in fields if kind in (None, what)]


def _describe(card: Card, index: int, identity: str) -> str:
    """Return the line that state.c reads for card `index`, or for a slice of it."""
    utilization = -1 if card.utilization is None else card.utilization
    return (
        f"{card.mib * MIB:d} {card.reserved_mib * MIB:d} {card.used_mib * MIB:d} {card.speed:d} "
        f"{_COMPUTE_MODES[card.compute_mode]} {utilization:d} {index + 1} {card.memory_info:d} "
        f"{_PROCESS_INFO.index(card.process_info)} {card.mps:d} {card.garbled_name:d} "
        f"{card.capability[0]:d} {card.capability[1]:d} "
        f"{index} {identity} {card.name}"
    )


def _start_time(pid: int) -> int | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] in (b"Z", b"X") else int(fields[19])


def build(cache: str | os.PathLike[str] | None = None) -> Path:
    """Compile the libraries unless they are cached, and return their directory.

    `cache` defaults to $GPUSIM_CACHE, then to gpusim/ in the user's cache directory.
    """
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(cache or os.environ.get("GPUSIM_CACHE") or user_cache / "gpusim").resolve()
    if set(str(root)) & set(" :"):
        raise ValueError(f"LD_PRELOAD cannot name {root}; set GPUSIM_CACHE to a plainer path")
    digest = hashlib.sha256()
    for source in (Path(__file__), *sorted(_SOURCES.glob("*.[ch]"))):
        digest.update(source.read_bytes())
    target = root / digest.hexdigest()[:16]
    if not target.is_dir():
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            staging = Path(scratch, "lib")
            staging.mkdir()
            _compile_all(staging)
            try:
                staging.rename(target)
            except OSError:
                if not target.is_dir():  # otherwise a parallel build got there first
                    raise
    return target


def _compile_all(out: Path) -> None:
    def link(name: str, sources: Sequence[str], *flags: str, version: str = "GPUSIM") -> None:
        # Versioned symbols keep these libraries from capturing TensorFlow's own stubs
        # of the same names, and let the preloaded ones stand in for libcudart.
        (out / "symbols.map").write_text(f"{version} {{ global: *; }};\n")
        command = [
            *shlex.split(os.environ.get("CC", "cc")),
            *("-std=gnu11", "-O1", "-g", "-Wall", "-fPIC", "-shared", "-pthread", "-o", name),
            f"-Wl,-soname,{name},-Bsymbolic,--version-script=symbols.map,-rpath,$ORIGIN",
            *(str(_SOURCES / source) for source in sources),
            *flags,
        ]
        subprocess.run(command, cwd=out, check=True)

    link("libnvidia-ml.so.1", ["state.c", "turns.c", "nvml.c"])
    link("libcuda.so.1", ["state.c", "turns.c", "driver.c", "driver_memory.c", "driver_work.c"], "-ldl")
    link("libcudart.so.12", ["runtime.c"], "-DRUNTIME_MAJOR=12", "libcuda.so.1")
    for major, name in _PRELOADS.items():
        flags = (f"-DRUNTIME_MAJOR={major}", "-DPRELOADED", "libcuda.so.1")
        link(name, ["runtime.c"], *flags, version=f"libcudart.so.{major}")
    for name in _PLACEHOLDERS:
        link(name, ["placeholder.c"])
    (out / "libcuda.so").symlink_to("libcuda.so.1")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command on a simulated machine and return its exit status."""

    def sizes(text: str) -> list[Card]:
        return [Card(int(size)) for size in text.split(",") if size]

    parser = argparse.ArgumentParser(description="Run a command on a machine with simulated GPUs.")
    parser.add_argument("--cards", type=sizes, default="16384", help="sizes in MiB, as 16384,8192")
    parser.add_argument("--context-mib", type=int, default=500, help="cost of one CUDA context")
    parser.add_argument("--context-seconds", type=float, default=0.0, help="time to open one")
    parser.add_argument("--kernels", choices=("error", "skip"), default="error")
    parser.add_argument("--ledger", action="store_true", help="print the ledger to stderr at the end")
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="put -- before it")
    args = parser.parse_args(argv)

    with tempfile.TemporaryDirectory(prefix="gpusim-") as directory:
        try:
            machine = Machine(
                directory,
                args.cards,
                context_mib=args.context_mib,
                context_seconds=args.context_seconds,
                kernels=args.kernels,
            )
            process = subprocess.Popen(args.command, env=machine.env())
        except (ValueError, OSError) as error:
            parser.error(str(error))
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the command by itself
        signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number))
        status = process.wait()
        if args.ledger:
            for context in machine.ledger():
                peak = context.peak_bytes / MIB
                print(f"gpusim: pid {context.pid} card {context.card} peak {peak:.0f} MiB", file=sys.stderr)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
