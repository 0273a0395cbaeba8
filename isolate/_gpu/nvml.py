"""Reading GPUs through NVML, which opens no CUDA context. Any single query may be unsupported."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pynvml

_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_MPS_SERVER = "nvidia-cuda-mps-server"
_HOSTS_SHARE = 0.15  # of unified memory, counted as used: a host whose GPU has taken it all freezes


class BrokenDriver(Exception):
    """An NVIDIA driver seems to be installed, but does not answer."""


@dataclass(frozen=True)
class Gpu:
    """A card, or a MIG slice of one."""

    uuid: str
    name: str
    number: int  # NVML's, which follows the PCI bus
    mode: int
    handle: Any

    @property
    def exclusive(self) -> bool:
        return bool(self.mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)

    @property
    def prohibited(self) -> bool:
        return bool(self.mode == pynvml.NVML_COMPUTEMODE_PROHIBITED)


@dataclass(frozen=True)
class Inventory:
    gpus: list[Gpu]
    slices: dict[str, list[Gpu]]  # by the parent card's UUID, and by "MIG-<parent>/<gi>/<ci>"
    unreadable: list[str]
    lost: list[int]  # those of the unreadable that have failed, rather than being closed to us


@dataclass(frozen=True)
class Memory:
    total: int  # without the driver's own reserve, as CUDA counts it
    used: int
    measured: bool = True


_started_in: int | None = None


def inventory() -> Inventory:
    """Return every card in PCI order; none if there is no driver."""
    found = Inventory([], {}, [], [])
    if not _start():
        return found
    for number in range(_query(pynvml.nvmlDeviceGetCount) or 0):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(number)
            uuid = pynvml.nvmlDeviceGetUUID(handle)
        except pynvml.NVMLError as error:
            found.unreadable.append(f"card {number}: {error}")
            if error.value in _LOST:
                found.lost.append(number)
            continue
        name = _query(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU"
        card = Gpu(uuid, name, number, _query(pynvml.nvmlDeviceGetComputeMode, handle) or 0, handle)
        found.gpus.append(card)
        if (_query(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
            _add_slices(card, found.slices)
    return found


def _add_slices(card: Gpu, slices: dict[str, list[Gpu]]) -> None:
    slices[card.uuid] = []
    for position in range(_query(pynvml.nvmlDeviceGetMaxMigDeviceCount, card.handle) or 0):
        handle = _query(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card.handle, position)
        if handle is None or not (uuid := _query(pynvml.nvmlDeviceGetUUID, handle)):
            continue
        name = _query(pynvml.nvmlDeviceGetName, handle) or card.name
        piece = replace(card, uuid=uuid, name=name, handle=handle)
        slices[card.uuid].append(piece)
        instance = _query(pynvml.nvmlDeviceGetGpuInstanceId, handle)
        compute = _query(pynvml.nvmlDeviceGetComputeInstanceId, handle)
        slices[f"MIG-{card.uuid}/{instance}/{compute}"] = [piece]


def unreadable(uuid: str) -> Gpu:
    """Return a stand-in for a card that CUDA counts but NVML cannot read. It counts as lost."""
    return Gpu(uuid, "unreadable GPU", -1, 0, None)


def memory(gpu: Gpu) -> Memory | None:
    """Return the card's memory, or None if the card is lost."""
    if gpu.handle is None:
        return None
    for version in (pynvml.nvmlMemory_v2, None):
        try:
            info = pynvml.nvmlDeviceGetMemoryInfo(gpu.handle, version=version)
        except pynvml.NVMLError as error:
            if error.value in _LOST:
                return None
        else:
            return Memory(info.used + info.free, info.used)
    # Unified-memory machines give no figures: the GPU draws on system RAM.
    import psutil

    ram = psutil.virtual_memory()
    free = max(0, ram.available - int(ram.total * _HOSTS_SHARE))
    return Memory(ram.total, ram.total - free, measured=False)


def processes(gpu: Gpu) -> dict[int, int]:
    """Return bytes by pid (0 where unknown). They may be another namespace's pids: never signal them."""
    if gpu.handle is None:
        return {}
    listed = _query(pynvml.nvmlDeviceGetComputeRunningProcesses, gpu.handle) or []
    clients = _query(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, gpu.handle) or []
    return {process.pid: process.usedGpuMemory or 0 for process in (*listed, *clients)}


def drawing(gpu: Gpu) -> set[int]:
    """Return the pids of the programs that draw on it."""
    listed = _query(pynvml.nvmlDeviceGetGraphicsRunningProcesses, gpu.handle) if gpu.handle else None
    return {process.pid for process in listed or ()}


def is_mps_server(pid: int) -> bool:
    return _MPS_SERVER in (_query(pynvml.nvmlSystemGetProcessName, pid) or "")


def utilization(gpu: Gpu) -> float | None:
    """Return the share of the last moments in which a kernel ran."""
    rates = _query(pynvml.nvmlDeviceGetUtilizationRates, gpu.handle)
    return min(1.0, rates.gpu / 100) if rates else None


def generation(gpu: Gpu) -> int | None:
    """Return the major number of its compute capability."""
    capability = _query(pynvml.nvmlDeviceGetCudaComputeCapability, gpu.handle)
    return capability[0] if capability else None


def own_memory(uuids: tuple[str, ...]) -> int:
    """Return what this process holds on the fullest of these GPUs; 0 if the driver does not say."""
    try:
        found = inventory()
    except BrokenDriver:
        return 0
    gpus = [*found.gpus, *(piece for pieces in found.slices.values() for piece in pieces)]
    return max((processes(gpu).get(os.getpid(), 0) for gpu in gpus if gpu.uuid in uuids), default=0)


def _start() -> bool:
    global _started_in
    if _started_in != os.getpid():  # NVML's state does not survive a fork
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND and not os.path.exists("/dev/nvidiactl"):
                return False
            raise BrokenDriver(f"the NVIDIA driver does not answer (NVML: {error})") from None
        if not hasattr(pynvml, "nvmlMemory_v2"):  # it would also give garbage for pids
            raise BrokenDriver(
                f"an old pynvml ({pynvml.__file__}) hides the one that isolate needs. Run `pip uninstall pynvml` "
                "and `pip install --force-reinstall nvidia-ml-py`"
            )
        _started_in = os.getpid()
    return True


def _query(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except (pynvml.NVMLError, UnicodeDecodeError):  # under WSL 2 some drivers garble names
        return None
