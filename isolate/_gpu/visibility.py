"""Which GPUs this process may use, numbered as CUDA would number them here."""

from __future__ import annotations

import functools
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from isolate._errors import DeviceError, warn
from isolate._public import public
from isolate._system import conventions
from isolate._text import size

from . import nvml
from .nvml import Gpu

_ASK_ORDER = """
import ctypes, sys, uuid
cuda, count, raw = ctypes.CDLL(sys.argv[1]), ctypes.c_int(), ctypes.create_string_buffer(16)
assert cuda.cuInit(0) == 0 and cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for device in range(count.value):
    assert cuda.cuDeviceGetUuid(raw, device) == 0
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""


@public
@dataclass(frozen=True)
class Device:
    """A GPU. `index` is the N of `cuda:N` in this process; memory is in bytes."""

    index: int
    uuid: str
    name: str
    memory_total: int
    memory_free: int


@dataclass(frozen=True)
class Visible:
    gpus: list[Gpu]
    """In CUDA's order. A lost card keeps its place, and `nvml.memory` gives None for it."""
    by_number: bool = False
    """Whether NVML's numbers select the same cards in CUDA. If not, workers are pinned by UUID."""
    problem: str = ""
    any_lost: bool = False


@public
def devices() -> list[Device]:
    """Return the GPUs this process may use. Opens no CUDA context."""
    seen = visible(os.environ)
    if seen.problem:
        warn(f"Some GPUs cannot be used: {seen.problem}.")
    readings = ((index, gpu, nvml.memory(gpu)) for index, gpu in enumerate(seen.gpus))
    return [Device(i, gpu.uuid, gpu.name, m.total, m.total - m.used) for i, gpu, m in readings if m]


def visible(env: Mapping[str, str]) -> Visible:
    setting = env.get("CUDA_VISIBLE_DEVICES")
    entries = None if setting is None else [entry.strip() for entry in setting.split(",")]
    if entries and not re.match(r"\+?\d|GPU-|MIG-", entries[0]):
        return Visible([])  # "", "-1" and "NoDevFiles" hide every GPU on purpose
    try:
        found = nvml.inventory()
    except nvml.BrokenDriver as error:
        return Visible([], problem=str(error))
    by_name = bool(entries and entries[0].startswith(("GPU-", "MIG-")))
    by_bus = by_name or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    cards = _in_cuda_order(found, "PCI_BUS_ID" if by_bus else "FASTEST_FIRST")
    problems = [f"NVML cannot read {what}" for what in found.unreadable]
    if entries is None:
        gpus = [gpu for card in cards for gpu in found.slices.get(card.uuid, [card])]
    else:
        gpus = _listed(entries, cards, found.slices, by_name)
        if found.gpus and not gpus:
            problems.append(f"CUDA_VISIBLE_DEVICES={setting!r} selects none of this machine's GPUs")
    shifted = found.slices or found.unreadable or "CUDA_MPS_PIPE_DIRECTORY" in env
    return Visible(gpus, not (by_name or shifted), "; ".join(problems), bool(found.lost))


def choose(gpus: Sequence[Gpu], wanted: Sequence[int | str], problem: str = "") -> list[int]:
    """Return the positions in `gpus` that the `devices` option names."""
    positions: list[int] = []
    for entry in wanted:
        matches = [i for i, gpu in enumerate(gpus) if i == entry or gpu.uuid.startswith(str(entry))]
        if len(matches) != 1:
            trouble = "matches several GPUs" if matches else "is not there"
            raise DeviceError(f"GPU {entry} {trouble}. {_listing(gpus, problem)}")
        if matches[0] in positions:
            raise DeviceError(f"devices names GPU {matches[0]} twice; per_device= puts several trials on one")
        positions += matches
    return positions


def _listing(gpus: Sequence[Gpu], problem: str) -> str:
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    text = (
        "This process sees" if setting is None else f"With CUDA_VISIBLE_DEVICES={setting!r} this process sees"
    )
    if not gpus:
        return f"{text} no GPU{': ' + problem if problem else ''}. devices='auto' falls back to the CPU."
    rows = [
        f"\n  {index}: {gpu.name}, {size(m.total) if (m := nvml.memory(gpu)) else 'lost'}, {gpu.uuid}"
        for index, gpu in enumerate(gpus)
    ]
    return f"{text}:{''.join(rows)}"


def _listed(entries: list[str], cards: list[Gpu], slices: dict[str, list[Gpu]], by_name: bool) -> list[Gpu]:
    """Read CUDA_VISIBLE_DEVICES as the driver does: a bad entry ends the list, a repeat empties it."""
    named = {gpu.uuid: gpu for gpu in (*cards, *(piece for group in slices.values() for piece in group))}
    chosen: list[Gpu] = []
    for entry in entries:
        if not by_name:
            number = re.match(r"\+?\d+", entry)
            matches = cards[int(number[0]) :][:1] if number else []
        elif entry.startswith("MIG-GPU-") and entry in slices:
            matches = slices[entry]
        else:
            matches = [gpu for uuid, gpu in named.items() if len(entry) > 4 and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        for match in slices.get(matches[0].uuid, matches):
            if any(gpu.uuid == match.uuid for gpu in chosen):
                return []
            chosen.append(match)
    return chosen


def _in_cuda_order(found: nvml.Inventory, policy: str) -> list[Gpu]:
    # Equal names do not prove equal speed, so any two cards are worth one question to the driver.
    # So is a card that NVML cannot read: if CUDA still counts it, skipping it would shift the
    # later numbers onto cards that were not granted.
    known = {card.uuid: card for card in found.gpus}
    if not known or (not found.unreadable and (policy == "PCI_BUS_ID" or len(known) == 1)):
        return found.gpus
    order = _cuda_order(tuple(known), policy)
    if found.slices and not known.keys() <= set(order):
        return found.gpus  # older drivers show one slice and hide the rest, which says nothing of order
    return [known.get(uuid) or nvml.unreadable(uuid) for uuid in dict.fromkeys((*order, *known))]


@functools.cache
def _cuda_order(uuids: tuple[str, ...], policy: str) -> tuple[str, ...]:
    """Ask the driver how it orders the cards, in a process that can be thrown away."""
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    env["CUDA_DEVICE_ORDER"] = policy
    command = [sys.executable, "-I", "-S", "-c", _ASK_ORDER, conventions.CUDA_LIBRARY]
    try:
        answer = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        warn("NVML lists GPUs but CUDA does not start, so their order is assumed. Run `isolate doctor`.")
        return uuids
    return tuple(answer.stdout.split())
