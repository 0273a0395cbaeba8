"""Tests of the simulator, and of the framework behaviour observed through it.

Frameworks that are absent or CPU-only are skipped, except under CI, where that is a failure.
"""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

import client
import gpusim
from gpusim import MIB, Card, Machine

CONTEXT = 500  # MiB, the default overhead
INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, UNAVAILABLE = 1, 2, 3, 46
NO_DEVICE, INVALID_DEVICE, DRIVER_MISMATCH, UNKNOWN = 100, 101, 803, 999
INVALID_CONTEXT, CONTEXT_IS_DESTROYED = 201, 709

COMMON = """
import json, os, sys, traceback
MIB = 1 << 20

def report(*values):
    print("REPORT", json.dumps(values), flush=True)

def error_of(function, *args):
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"

def in_fork(function):
    if (pid := os.fork()) == 0:
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
"""

DRIVER = """
from ctypes import CDLL, byref, c_int, c_size_t, c_void_p, create_string_buffer
import uuid
cuda = CDLL("libcuda.so.1")

def visible():
    count, raw, found = c_int(), create_string_buffer(16), []
    cuda.cuDeviceGetCount(byref(count))
    for device in range(count.value):
        assert cuda.cuDeviceGetUuid(raw, device) == 0
        found.append(UUIDS.index(f"GPU-{uuid.UUID(bytes=raw.raw)}"))
    return found

def open_context(device=0):
    context = c_void_p()
    return (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(byref(context), device)
            or cuda.cuCtxSetCurrent(context))

pointer = c_void_p()
def allocate(mib):
    return cuda.cuMemAlloc_v2(byref(pointer), c_size_t(mib * MIB))

def free_mib():
    free, total = c_size_t(), c_size_t()
    assert cuda.cuMemGetInfo_v2(byref(free), byref(total)) == 0
    return free.value // MIB
"""

NVML = """
import pynvml as nv
nv.nvmlInit()
handles = [nv.nvmlDeviceGetHandleByIndex(i) for i in range(nv.nvmlDeviceGetCount())]

def refusals(handle):
    errors = [error_of(nv.nvmlDeviceGetMemoryInfo, handle, version) for version in (None, nv.nvmlMemory_v2)]
    errors.append(error_of(nv.nvmlDeviceGetComputeRunningProcesses, handle))
    return [error and error.split(":")[0].removeprefix("NVMLError_") for error in errors]

def users(handle):
    return [[p.pid, p.usedGpuMemory] for p in nv.nvmlDeviceGetComputeRunningProcesses(handle)]
"""

TORCH = """
import torch
def empty(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")
"""

TENSORFLOW = """
import tensorflow as tf
def gpus():
    return tf.config.list_physical_devices("GPU")

def cap(gpu, mib):
    limit = tf.config.LogicalDeviceConfiguration(memory_limit=mib)
    tf.config.set_logical_device_configuration(gpu, [limit])

def use():
    tensor = tf.identity(tf.constant([1.0, 2.0]))
    assert tensor.device.endswith("GPU:0") and tensor.numpy().tolist() == [1.0, 2.0]
"""


def start(machine: Machine, prelude: str, code: str, **extra: str) -> subprocess.Popen[str]:
    base = {k: v for k, v in os.environ.items() if not k.startswith(("CUDA_", "PYTORCH_", "TF_"))}
    names = f"UUIDS = {machine.uuids!r}\nSLICES = {machine.slice_uuids!r}\n"
    program = f"{names}{COMMON}{prelude}{textwrap.dedent(code)}"
    return subprocess.Popen(
        [sys.executable, "-c", program],
        env=machine.env(base | extra),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def finish(process: subprocess.Popen[str]) -> list[Any]:
    """Return everything the program passed to report(), as one list."""
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0
    lines = [line for line in output.splitlines() if line.startswith("REPORT ")]
    return [value for line in lines for value in json.loads(line.removeprefix("REPORT "))]


def run(machine: Machine, prelude: str, code: str, **extra: str) -> list[Any]:
    return finish(start(machine, prelude, code, **extra))


@contextmanager
def holding(machine: Machine, mib: int) -> Iterator[subprocess.Popen[str]]:
    """Keep another process alive that holds a context and `mib` on the first card."""
    code = f"print(open_context() or allocate({mib}), flush=True); sys.stdin.read()"
    with start(machine, DRIVER, code, CUDA_VISIBLE_DEVICES=machine.uuids[0]) as process:
        assert process.stdout and process.stdout.readline() == "0\n"
        yield process


def peaks(machine: Machine) -> list[tuple[int, int]]:
    return [(context.card, context.peak_bytes // MIB) for context in machine.ledger()]


def require(module: str, condition: str) -> None:
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    if importlib.util.find_spec(module) is None:
        give_up(f"{module} is not installed")
    answer = subprocess.check_output([sys.executable, "-c", f"import {module}; print({condition})"])
    if answer.split()[-1] != b"True":
        give_up(f"needs {condition}")


@pytest.fixture
def machine(tmp_path: Path) -> Machine:
    return Machine(tmp_path, [16384, 16384, 8192])


@pytest.fixture
def sliced(tmp_path: Path) -> Machine:
    return Machine(tmp_path, [8192, Card(20480, mig=(5120, 10240)), Card(8192, mig=(4096,))])


class TestDriver:
    @pytest.mark.parametrize(
        ("value", "status", "cards"),
        [
            ("2,0", 0, [2, 0]),
            ("0,2,-1,1", 0, [0, 2]),
            ("1,7,0", 0, [1]),
            ("{2},{0}", 0, [2, 0]),
            ("{1:.10}", 0, [1]),
            ("{1},GPU-nope,{0}", 0, [1]),
            ("", NO_DEVICE, []),
            ("-1", NO_DEVICE, []),
            ("GPU-", NO_DEVICE, []),
            ("0,0", INVALID_DEVICE, []),
        ],
    )
    def test_visible_devices(self, machine: Machine, value: str, status: int, cards: list[int]) -> None:
        value = value.format(*machine.uuids)
        code = "report(cuda.cuInit(0), visible())"
        assert run(machine, DRIVER, code, CUDA_VISIBLE_DEVICES=value) == [status, cards]
        assert [event.detail for event in machine.events("init")] == [value]

    def test_ambiguous_uuid_prefix(self, tmp_path: Path) -> None:
        machine = Machine(tmp_path, [1024] * 17)  # two of 17 must share a first digit
        prefixes = [uuid[:5] for uuid in machine.uuids]
        shared = max(prefixes, key=prefixes.count)
        assert run(machine, DRIVER, "report(cuda.cuInit(0))", CUDA_VISIBLE_DEVICES=shared) == [NO_DEVICE]

    def test_visibility_is_read_once_at_init(self, machine: Machine) -> None:
        code = """
            for value in "2", "0,1":
                os.environ["CUDA_VISIBLE_DEVICES"] = value
                cuda.cuInit(0)
                report(visible())
        """
        assert run(machine, DRIVER, code) == [[2], [2]]

    def test_device_order(self, tmp_path: Path) -> None:
        machine = Machine(tmp_path, [1024, 1024, Card(1024, speed=1)])
        code = "cuda.cuInit(0); report(*visible())"
        assert run(machine, DRIVER, code) == [2, 0, 1]
        assert run(machine, DRIVER, code, CUDA_VISIBLE_DEVICES="0") == [2]
        assert run(machine, DRIVER, code, CUDA_DEVICE_ORDER="PCI_BUS_ID") == [0, 1, 2]

    def test_fork_works_only_before_init(self, machine: Machine) -> None:
        code = """
            in_fork(lambda: report(open_context()))
            report(open_context())
            in_fork(lambda: report(cuda.cuInit(0), allocate(1)))
            report(allocate(1))
        """
        assert run(machine, DRIVER, code) == [0, 0, NOT_INITIALIZED, NOT_INITIALIZED, 0]

    def test_allocation_and_release(self, machine: Machine) -> None:
        room = 8192 - CONTEXT
        code = f"""
            open_context(2)
            report(allocate({room + 1}), allocate({room}), free_mib())
            report(cuda.cuMemFree_v2(pointer), cuda.cuMemFree_v2(pointer), free_mib())
            allocate(100)
            cuda.cuDevicePrimaryCtxRelease_v2(2)
            open_context(2)
            report(free_mib())
        """
        assert run(machine, DRIVER, code) == [OUT_OF_MEMORY, 0, 0, 0, INVALID_VALUE, room, room]
        assert peaks(machine) == [(2, 8192), (2, CONTEXT)]
        assert len(machine.events("oom")) == 1

    def test_memory_is_shared_and_freed_by_death(self, machine: Machine) -> None:
        code = "open_context(); report(allocate(10000))"
        with holding(machine, 10000) as other:
            assert run(machine, DRIVER, code) == [OUT_OF_MEMORY]
            size = (10000 + CONTEXT) * MIB
            assert machine.ledger()[0] == gpusim.Context(other.pid, 0, True, size, size)
            other.kill()
            os.waitid(os.P_PID, other.pid, os.WEXITED | os.WNOWAIT)  # dead but not yet reaped
            assert machine.ledger()[0] == gpusim.Context(other.pid, 0, False, 0, size)
            assert run(machine, DRIVER, code) == [0]

    def test_racing_processes_never_overfill(self, tmp_path: Path) -> None:
        machine = Machine(tmp_path, [2000], context_mib=0)
        code = """
            open_context()
            print(flush=True)
            sys.stdin.readline()
            print(sum(allocate(1) == 0 for _ in range(1000)), flush=True)
            sys.stdin.read()
        """
        racers: list[Any] = [start(machine, DRIVER, code) for _ in range(4)]
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            print(file=racer.stdin, flush=True)
        won = [int(racer.stdout.readline()) for racer in racers]
        for racer in racers:
            finish(racer)
        assert sum(won) == 2000

    @pytest.mark.parametrize(
        ("card", "status"),
        [(Card(900), OUT_OF_MEMORY), (Card(8192, compute_mode="exclusive"), UNAVAILABLE)],
    )
    def test_second_context_refused(self, tmp_path: Path, card: Card, status: int) -> None:
        machine = Machine(tmp_path, [card])
        with holding(machine, 1):
            assert run(machine, DRIVER, "report(open_context())") == [status]
        assert run(machine, DRIVER, "report(open_context())") == [0]


class TestTime:
    def test_context_queries_open_nothing(self, machine: Machine) -> None:
        code = """
            def look():
                flags, active, current, size = c_int(), c_int(), c_void_p(), c_size_t()
                report([cuda.cuDevicePrimaryCtxGetState(0, byref(flags), byref(active)), active.value,
                        cuda.cuCtxGetCurrent(byref(current)), bool(current),
                        cuda.cuMemGetInfo_v2(byref(size), byref(size))])
            context = c_void_p()
            look()
            cuda.cuInit(0); look()
            cuda.cuDevicePrimaryCtxRetain(byref(context), 0); look()
            cuda.cuCtxSetCurrent(context); look()
            in_fork(look)
            cuda.cuDevicePrimaryCtxRelease(0); look()
        """
        no_driver = [NOT_INITIALIZED, 0, NOT_INITIALIZED, False, NOT_INITIALIZED]
        assert run(machine, DRIVER, code) == [
            no_driver,
            [0, 0, 0, False, INVALID_CONTEXT],
            [0, 1, 0, False, INVALID_CONTEXT],
            [0, 1, 0, True, 0],
            no_driver,
            [0, 0, 0, True, CONTEXT_IS_DESTROYED],
        ]
        assert len(machine.ledger()) == 1

    def test_a_context_takes_its_time_once(self, tmp_path: Path) -> None:
        code = """
            import time
            began = time.monotonic()
            report(open_context(), time.monotonic() - began >= 0.2)
            report(any(open_context() for _ in range(10000)))  # would outlast the test's time limit
        """
        assert run(Machine(tmp_path, [1024], context_seconds=0.2), DRIVER, code) == [0, True, False]

    def test_opening_a_context_holds_up_nobody_else(self, tmp_path: Path) -> None:
        machine = Machine(tmp_path, [4096], context_seconds=3600)
        openers = [start(machine, DRIVER, "open_context()") for _ in range(2)]
        try:
            code = "while len(users(handles[0])) < 2: os.sched_yield()"
            run(machine, NVML, code)
            assert [opener.poll() for opener in openers] == [None, None]
        finally:
            for opener in openers:
                opener.kill()
                opener.communicate()

    def test_processes_take_turns_asleep(self, machine: Machine) -> None:
        code = """
            import client, time
            client.hold()
            print(flush=True)
            sys.stdin.readline()
            began, used = time.monotonic(), time.process_time()
            client.work(0.3)
            report(began, time.monotonic(), time.process_time() - used)
        """
        workers: list[Any] = [start(machine, "", code, **client.ENV) for _ in range(3)]
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:
            print(file=worker.stdin, flush=True)
        began, ended, used = zip(*map(finish, workers), strict=True)
        assert max(ended) - min(began) >= 0.899
        assert max(used) < 0.1

    def test_utilization_follows_work_and_a_death_frees_the_card(self, tmp_path: Path) -> None:
        machine = Machine(tmp_path, [4096, Card(4096, utilization=7)])
        code = """
            import client, time
            def busy(card):
                return nv.nvmlDeviceGetUtilizationRates(handles[card]).gpu
            if (pid := os.fork()) == 0:
                client.work(3600)
            while busy(0) < 100:
                time.sleep(0.02)
            report(busy(1))
            os.kill(pid, 9)
            while busy(0):
                time.sleep(0.02)
            began = time.monotonic()
            client.work(0.1)
            report(busy(0), time.monotonic() - began, error_of(client.work, -1))
        """
        other, share, taken, error = run(machine, NVML, code, **client.ENV)
        assert (other, error) == (7, "RuntimeError: CUDA_ERROR_INVALID_VALUE")
        assert share == 20 or (taken > 0.49 and share < 20)  # a late reading misses some of the work


class TestNvml:
    def test_lists_every_card_in_pci_order(self, tmp_path: Path) -> None:
        fast = Card(2048, name="Fast one", speed=1, utilization=40, compute_mode="exclusive")
        machine = Machine(tmp_path, [1024, fast])
        code = """
            for h in handles:
                report([nv.nvmlDeviceGetName(h), nv.nvmlDeviceGetUUID(h), nv.nvmlDeviceGetPciInfo(h).busId,
                        nv.nvmlDeviceGetUtilizationRates(h).gpu, nv.nvmlDeviceGetComputeMode(h)])
            report(nv.nvmlDeviceGetIndex(nv.nvmlDeviceGetHandleByUUID(UUIDS[1])))
            report(error_of(nv.nvmlDeviceGetMigMode, handles[0]))
        """
        assert run(machine, NVML, code, CUDA_VISIBLE_DEVICES="") == [
            ["Simulated GPU", machine.uuids[0], "00000000:01:00.0", 0, 0],
            ["Fast one", machine.uuids[1], "00000000:02:00.0", 40, 3],
            1,
            "NVMLError_NotSupported: Not Supported",
        ]
        assert machine.events("init") == []

    def test_memory_and_processes(self, tmp_path: Path) -> None:
        machine = Machine(tmp_path, [Card(8000, reserved_mib=300, used_mib=200), 8000])
        code = """
            v1 = nv.nvmlDeviceGetMemoryInfo(handles[0])
            v2 = nv.nvmlDeviceGetMemoryInfo(handles[0], version=nv.nvmlMemory_v2)
            report([n // MIB for n in (v1.total, v1.used, v1.free)])
            report([n // MIB for n in (v2.total, v2.reserved, v2.used, v2.free)])
            for h in handles:
                report([[p.pid, p.usedGpuMemory // MIB] for p in nv.nvmlDeviceGetComputeRunningProcesses(h)])
        """
        with holding(machine, 1000) as other:
            seen = run(machine, NVML, code)
        assert seen == [[8000, 2000, 6000], [8000, 300, 1700, 6000], [[other.pid, 1500]], []]


class TestMig:
    def test_nvml_lists_slices_and_guards_the_parent(self, sliced: Machine) -> None:
        code = """
            card = handles[1]
            report(len(handles), nv.nvmlDeviceGetMigMode(card), nv.nvmlDeviceGetMaxMigDeviceCount(card))
            for position in 0, 1:
                h = nv.nvmlDeviceGetMigDeviceHandleByIndex(card, position)
                parent = nv.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(h)
                report([nv.nvmlDeviceGetUUID(h), nv.nvmlDeviceGetMemoryInfo(h).total // MIB,
                        nv.nvmlDeviceGetGpuInstanceId(h), nv.nvmlDeviceGetComputeInstanceId(h),
                        nv.nvmlDeviceGetIndex(parent)])
            report(error_of(nv.nvmlDeviceGetMigDeviceHandleByIndex, card, 2), refusals(card))
        """
        assert run(sliced, NVML, code) == [
            *(3, [1, 1], 7),
            [sliced.slice_uuids[0], 5120, 1, 0, 1],
            [sliced.slice_uuids[1], 10240, 2, 0, 1],
            "NVMLError_NotFound: Not Found",
            3 * ["NoPermission"],
        ]

    @pytest.mark.parametrize(
        ("value", "sizes"),
        [
            ("{slices[1]}", [10240]),
            ("{slices[2]:.12},{slices[0]}", [4096, 5120]),
            ("MIG-{cards[1]}/2/0", [10240]),
            ("MIG-{cards[1]}/3/0", []),
            ("1,0", [5120, 10240, 8192]),
            ("{cards[1]},{slices[0]}", []),
        ],
    )
    def test_selection(self, sliced: Machine, value: str, sizes: list[int]) -> None:
        code = """
            cuda.cuInit(0)
            total, device = c_size_t(), 0
            while cuda.cuDeviceTotalMem_v2(byref(total), device) == 0:
                report(total.value // MIB)
                device += 1
        """
        value = value.format(cards=sliced.uuids, slices=sliced.slice_uuids)
        assert run(sliced, DRIVER, code, CUDA_VISIBLE_DEVICES=value) == sizes

    def test_each_slice_has_its_own_memory(self, sliced: Machine) -> None:
        code = """
            report(open_context(), allocate(10240), allocate(9000), visible())
            first, second = map(nv.nvmlDeviceGetHandleByUUID, SLICES[:2])
            report(nv.nvmlDeviceGetMemoryInfo(first).used, users(first))
            report(users(second) == [[os.getpid(), nv.nvmlDeviceGetMemoryInfo(second).used]])
        """
        seen = run(sliced, DRIVER + NVML, code, CUDA_VISIBLE_DEVICES=sliced.slice_uuids[1])
        assert seen == [0, OUT_OF_MEMORY, 0, [1], 0, [], True]
        (context,) = sliced.ledger()
        assert (context.card, context.slice, context.peak_bytes) == (1, 1, (CONTEXT + 9000) * MIB)


class TestFaults:
    def test_missing_figures(self, tmp_path: Path) -> None:
        cards = [
            Card(1024, memory_info=False),
            Card(1024, process_info="none"),
            Card(1024, process_info="no_memory"),
            Card(1024, process_info="foreign_pids"),
        ]
        code = """
            report(os.getpid(), [open_context(device) for device in range(4)])
            report(refusals(handles[0]), refusals(handles[1]), users(handles[2]), users(handles[3]))
        """
        pid, *seen = run(Machine(tmp_path, cards), DRIVER + NVML, code)
        assert seen == [
            [0, 0, 0, 0],
            ["NotSupported", "NotSupported", None],
            [None, None, "NotSupported"],
            [[pid, None]],
            [[pid + 5_000_000, CONTEXT * MIB]],
        ]

    def test_mps_and_odd_answers(self, tmp_path: Path) -> None:
        odd = Card(1024, utilization=None, capability=(7, 5), garbled_name=True, process_info="zero_memory")
        machine = Machine(tmp_path, [Card(4096, mps=True, compute_mode="exclusive"), odd])
        code = """
            report(os.getpid(), open_context(0), open_context(1))
            for h in handles:
                clients = nv.nvmlDeviceGetMPSComputeRunningProcesses(h)
                report(users(h), [[p.pid, p.usedGpuMemory // MIB] for p in clients])
            for ask in nv.nvmlDeviceGetUtilizationRates, nv.nvmlDeviceGetName:
                report(error_of(ask, handles[1]).split(":")[0])
            report(nv.nvmlSystemGetProcessName(4_999_999), nv.nvmlDeviceGetCudaComputeCapability(handles[1]))
        """
        with holding(machine, 100) as other:
            pid, *seen = run(machine, DRIVER + NVML, code)
        assert seen == [
            *(0, 0),
            *([[4_999_999, 30 * MIB]], [[other.pid, CONTEXT + 100], [pid, CONTEXT]]),
            *([[pid, 0]], []),
            *("NVMLError_NotSupported", "UnicodeDecodeError"),
            *("/usr/bin/nvidia-cuda-mps-server", [7, 5]),
        ]

    def test_running_process_notices_a_lost_card(self, machine: Machine) -> None:
        code = """
            print(open_context(1) or allocate(1), flush=True)
            sys.stdin.read()
            report(allocate(1), refusals(handles[1]), refusals(handles[0]))
            report(nv.nvmlDeviceGetCount(), error_of(nv.nvmlDeviceGetHandleByIndex, 1))
        """
        process = start(machine, DRIVER + NVML, code)
        assert process.stdout and process.stdout.readline() == "0\n"
        machine.lose(1)
        *seen, handle_error = finish(process)
        assert seen == [UNKNOWN, 3 * ["GpuIsLost"], 3 * [None], 3]
        assert handle_error.startswith("NVMLError_GpuIsLost")
        code = "report(open_context(1), open_context(2), visible())"
        assert run(machine, DRIVER, code) == [UNKNOWN, 0, [0, 1, 2]]
        assert run(Machine(machine.directory, machine.cards), DRIVER, code) == [0, 0, [0, 1, 2]]

    def test_process_can_lose_a_card_and_its_slices(self, sliced: Machine) -> None:
        code = """
            piece = nv.nvmlDeviceGetHandleByUUID(SLICES[2])
            report(open_context())
            open(os.environ["GPUSIM_DIR"] + "/lost-2", "w").close()
            report(allocate(1), refusals(piece))
        """
        seen = run(sliced, DRIVER + NVML, code, CUDA_VISIBLE_DEVICES=sliced.slice_uuids[2])
        assert seen == [0, UNKNOWN, 3 * ["GpuIsLost"]]

    @pytest.mark.parametrize(
        ("driver", "nvml", "cuda"),
        [
            ("ok", "None", 0),
            ("mismatch", "NVMLError_LibRmVersionMismatch", DRIVER_MISMATCH),
            ("no_cuda", "None", UNKNOWN),
        ],
    )
    def test_driver_states(self, tmp_path: Path, driver: Any, nvml: str, cuda: int) -> None:
        code = "import pynvml; report(str(error_of(pynvml.nvmlInit)).split(':')[0], cuda.cuInit(0))"
        assert run(Machine(tmp_path, [1024], driver=driver), DRIVER, code) == [nvml, cuda]


@pytest.fixture(scope="module")
def cuda_torch() -> None:
    require("torch", "str(torch.version.cuda).startswith('13.')")


@pytest.mark.frameworks
@pytest.mark.usefixtures("cuda_torch")
class TestTorch:
    def test_devices_memory_and_copies(self, machine: Machine) -> None:
        code = """
            card = torch.cuda.get_device_properties(2)
            report(torch.cuda.is_available(), torch.cuda.device_count())
            report(f"GPU-{card.uuid}", card.total_memory // MIB)
            torch.cuda.set_device(2)
            kept = empty(1000)
            report(torch.cuda.mem_get_info()[0] // MIB)
            report(torch.arange(3).pin_memory().cuda().clone().cpu().tolist())
            report(error_of(empty, 8000), error_of(kept.add_, 1))
        """
        *seen, too_big, kernel = run(machine, TORCH, code)
        assert seen == [True, 3, machine.uuids[2], 8192, 8192 - CONTEXT - 1000, [0, 1, 2]]
        assert too_big.startswith("OutOfMemoryError")
        assert "not supported by gpusim" in kernel
        assert peaks(machine) == [(2, CONTEXT + 1000 + 2)]

    def test_slices_and_lost_cards(self, sliced: Machine) -> None:
        code = """
            def on_slice():
                os.environ["CUDA_VISIBLE_DEVICES"] = SLICES[0]
                kept = empty(1000)
                card = torch.cuda.get_device_properties(0)
                report(torch.cuda.device_count(), f"MIG-{card.uuid}", card.total_memory // MIB)
                report(error_of(empty, 5000))
            in_fork(on_slice)
            kept = empty(100)
            open(os.environ["GPUSIM_DIR"] + "/lost-0", "w").close()
            report(error_of(empty, 100))
        """
        *seen, too_big, lost = run(sliced, TORCH, code)
        assert seen == [1, sliced.slice_uuids[0], 5120]
        assert too_big.startswith("OutOfMemoryError")
        assert "CUDA error: unknown error" in lost
        assert peaks(sliced) == [(1, CONTEXT + 1000), (0, CONTEXT + 100)]
        assert [context.slice for context in sliced.ledger()] == [0, None]

    def test_skipped_kernels(self, tmp_path: Path) -> None:
        machine = Machine(tmp_path, [8192], kernels="skip")
        assert run(machine, TORCH, "report(torch.tensor([1]).cuda().add_(1).item())") == [1]
        assert [event.detail for event in machine.events("kernel")] == ["skipped"]

    def test_fraction_caps_the_allocator_but_not_the_context(self, machine: Machine) -> None:
        code = """
            in_fork(lambda: torch.cuda.set_per_process_memory_fraction(0.25))  # opens no context
            torch.cuda.set_per_process_memory_fraction(0.25)
            kept = empty(4096)
            report(error_of(empty, 1))
        """
        (error,) = run(machine, TORCH, code)
        assert error.startswith("OutOfMemoryError") and "4.00 GiB allowed" in error
        assert peaks(machine) == [(0, 4096 + CONTEXT)]
        assert len(machine.events("init")) == 2 and machine.events("oom") == []

    def test_fraction_from_environment_is_read_at_first_use(self, machine: Machine) -> None:
        code = """
            old, new = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
            cap = "per_process_memory_fraction:0.25"
            for env in {old: cap}, {new: cap}, {old: cap + ",expandable_segments:True"}, {old: "", new: cap}:
                def child():
                    os.environ.update(env)
                    report(error_of(empty, 4000), str(error_of(empty, 5000))[:16])
                in_fork(child)
        """
        capped, uncapped = [None, "OutOfMemoryError"], [None, "None"]
        assert run(machine, TORCH, code) == 3 * capped + uncapped

    def test_child_can_be_pinned_after_import(self, machine: Machine) -> None:
        code = """
            import torch._dynamo
            torch.optim.Adam(torch.nn.Linear(2, 2).parameters())
            report(torch.cuda.device_count())
            def child():
                os.environ["CUDA_VISIBLE_DEVICES"] = UUIDS[2]
                report(torch.cuda.device_count(), empty(100).device.index)
            in_fork(child)
        """
        assert run(machine, TORCH, code) == [3, 1, 0]
        assert [event.detail for event in machine.events("init")] == [machine.uuids[2]]
        assert peaks(machine) == [(2, CONTEXT + 100)]

    @pytest.mark.parametrize(
        "call", ["torch.cuda.is_available()", "torch.ones(1, requires_grad=True).sum().backward()"]
    )
    def test_calls_that_spoil_fork(self, machine: Machine, call: str) -> None:
        code = f"{call}; report(torch.cuda.is_initialized()); in_fork(lambda: report(error_of(empty, 1)))"
        initialized, error = run(machine, TORCH, code)
        assert not initialized and error.startswith("RuntimeError")
        assert len(machine.events("init")) == 1 and machine.ledger() == []


@pytest.fixture(scope="module")
def cuda_tensorflow() -> None:
    require("tensorflow", "tensorflow.test.is_built_with_cuda()")


@pytest.mark.frameworks
@pytest.mark.usefixtures("cuda_tensorflow")
@pytest.mark.slow
class TestTensorFlow:
    def test_default_opens_every_card_and_fills_the_first(self, machine: Machine) -> None:
        assert run(machine, TENSORFLOW, "report(len(gpus())); use()") == [3]
        first, *others = sorted(peaks(machine))
        assert first[1] > 14000 and others == [(1, CONTEXT), (2, CONTEXT)]

    def test_pin_and_cap(self, machine: Machine) -> None:
        code = """
            tf.config.set_visible_devices(gpus()[1], "GPU")
            cap(gpus()[1], 2048)
            report(len(tf.config.list_logical_devices("GPU")))
            use()
            report(error_of(cap, gpus()[1], 2048), error_of(cap, gpus()[1], 1024))
        """
        count, same_again, changed = run(machine, TENSORFLOW, code)
        assert (count, same_again) == (1, None)
        assert changed == "RuntimeError: Virtual devices cannot be modified after being initialized"
        assert peaks(machine) == [(1, CONTEXT + 2048)]

    def test_growth_and_limit(self, machine: Machine) -> None:
        code = """
            def grow():
                tf.config.experimental.set_memory_growth(gpus()[0], True)
            def force_growth():
                os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
            in_fork(lambda: (grow(), use()))
            in_fork(lambda: (grow(), cap(gpus()[0], 1024), use()))
            in_fork(lambda: (force_growth(), cap(gpus()[0], 1024), use()))
            cap(gpus()[0], 1024)
            report(error_of(grow))
        """
        (error,) = run(machine, TENSORFLOW, code, CUDA_VISIBLE_DEVICES="2")
        assert error.startswith("ValueError: Cannot set memory growth")
        assert peaks(machine) == [(2, CONTEXT + 2), (2, CONTEXT + 1024), (2, CONTEXT + 2)]

    def test_exceeding_the_cap(self, tmp_path: Path) -> None:
        machine = Machine(tmp_path, [8192], kernels="skip")
        code = """
            cap(gpus()[0], 1024)
            for mib in 1000, 1100:
                report(error_of(tf.fill, [mib, MIB // 4], 1.0))
        """
        fits, too_big = run(machine, TENSORFLOW, code)
        assert fits is None and too_big.startswith("ResourceExhaustedError")
        assert peaks(machine) == [(0, CONTEXT + 1024)]

    def test_computation_raises(self, machine: Machine) -> None:
        code = """
            x = tf.constant([[1.0, 2.0], [3.0, 4.0]])
            report(error_of(tf.add, x, x), error_of(tf.matmul, x, x))
        """
        assert [error.split(":")[0] for error in run(machine, TENSORFLOW, code)] == 2 * ["InternalError"]

    def test_child_can_be_pinned_only_before_listing_devices(self, machine: Machine) -> None:
        code = """
            import keras
            def child():
                os.environ["CUDA_VISIBLE_DEVICES"] = UUIDS[2]
                report(error_of(use))
            in_fork(child)
            gpus()
            in_fork(child)
        """
        before, after = run(machine, TENSORFLOW, code)
        assert before is None and "CUDA_ERROR_NOT_INITIALIZED" in after
        assert [event.detail for event in machine.events("init")] == [machine.uuids[2], "(unset)"]
        assert [context.card for context in machine.ledger()] == [2]


def test_command_line() -> None:
    program = f"{COMMON}{DRIVER}open_context(1); allocate(100); sys.exit(7)"
    command = [sys.executable, gpusim.__file__, "--cards", "1024,2048", "--ledger", "--"]
    env = {k: v for k, v in os.environ.items() if not k.startswith("CUDA_")}
    done = subprocess.run(
        [*command, sys.executable, "-c", program], env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 7
    assert "card 1 peak 600 MiB" in done.stderr


@pytest.mark.parametrize(
    "fields",
    [
        {"mib": 0},
        {"mib": 1, "used_mib": 2},
        {"mib": 1, "name": "a\nb"},
        {"mib": 4, "mig": (3, 2)},
        {"mib": 4, "mig": (0,)},
        {"mib": 8, "mig": 8 * (1,)},
        {"mib": 1, "process_info": "some"},
    ],
)
def test_impossible_cards_are_rejected(fields: dict[str, Any]) -> None:
    with pytest.raises(ValueError):
        Card(**fields)
