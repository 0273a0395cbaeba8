"""isolate.devices() on simulated machines, checked against what their libcuda reports."""

import ctypes.util
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from gpusim import MIB, Card, Machine

# libcuda is asked after isolate, in the same process, so that it cannot influence the answer.
PROGRAM = """
import ctypes, dataclasses, json, os, sys, uuid, warnings
import isolate

before = dict(os.environ)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    found = isolate.devices()
assert dict(os.environ) == before
assert all(isinstance(device, isolate.Device) for device in found)
assert all(w.category is isolate.IsolateWarning and w.filename == "<string>" for w in caught), caught

in_cuda = []
if sys.argv[1] == "True":
    cuda, raw = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(16)
    cuda.cuInit(0)
    while cuda.cuDeviceGetUuid_v2(raw, len(in_cuda)) == 0:
        in_cuda.append(str(uuid.UUID(bytes=raw.raw)))
print(json.dumps({
    "pid": os.getpid(),
    "devices": [dataclasses.asdict(device) for device in found],
    "warnings": [str(w.message) for w in caught],
    "in_cuda": in_cuda,
}))
"""


def run(machine, program, *args, visible=None, order=None):
    env = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
    settings = {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": order}
    env |= {name: value for name, value in settings.items() if value is not None}
    command = [sys.executable, "-c", program, *args]
    output = subprocess.check_output(command, env=machine.env(env) if machine else env, timeout=120)
    return json.loads(output, object_hook=lambda fields: SimpleNamespace(**fields))


def look(machine, visible=None, order=None, ask_cuda=True):
    """Call devices() in a new process, and check that each index is CUDA's own for that GPU."""
    if visible:
        visible = visible.format(*machine.uuids, slices=machine.slice_uuids)
    seen = run(machine, PROGRAM, str(ask_cuda), visible=visible, order=order)
    seen.uuids = [device.uuid for device in seen.devices]
    if ask_cuda:
        numbered = {device.index: device.uuid[4:] for device in seen.devices}
        assert numbered.items() <= dict(enumerate(seen.in_cuda)).items()
    return seen


def assert_sees(seen, uuids):
    assert seen.uuids == uuids
    assert seen.in_cuda == [uuid[4:] for uuid in uuids]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path, [8192] * 6)


class TestVisibility:
    @pytest.mark.parametrize(
        ("visible", "cards"),
        [
            (None, [0, 1, 2, 3, 4, 5]),
            ("2,5", [2, 5]),
            (" 2, 5", [2, 5]),
            ("5,2,", [5, 2]),
            ("0,2,-1,1", [0, 2]),
            ("1,9,0", [1]),
            ("1gpu2,3", [1, 3]),
            ("1,{2}", [1]),
            ("{5},{2}", [5, 2]),
            ("{2:.12},{5:.9}", [2, 5]),
            ("{2},GPU-nope,{5}", [2]),
            ("{2},5", [2]),
        ],
    )
    def test_listed_cards_are_numbered_from_zero(self, machine, visible, cards):
        seen = look(machine, visible)
        assert_sees(seen, [machine.uuids[card] for card in cards])
        assert seen.warnings == []

    @pytest.mark.parametrize("visible", ["", "-1", "NoDevFiles", "-1,0"])
    def test_hiding_every_gpu_is_silent(self, machine, visible):
        seen = look(machine, visible)
        assert_sees(seen, [])
        assert seen.warnings == []

    @pytest.mark.parametrize("visible", ["6", "0,0", "{1},{1:.12}", "GPU-", "GPU-nope", "MIG-nope"])
    def test_list_that_selects_nothing_is_reported(self, machine, visible):
        seen = look(machine, visible)
        assert_sees(seen, [])
        (warning,) = seen.warnings
        assert repr(visible.format(*machine.uuids)) in warning

    def test_ambiguous_prefix_ends_the_list(self, tmp_path):
        machine = Machine(tmp_path, [1024] * 17)  # two of 17 must share a first digit
        prefixes = [uuid[:5] for uuid in machine.uuids]
        shared = max(prefixes, key=prefixes.count)
        assert_sees(look(machine, f"{{3}},{shared},{{4}}"), [machine.uuids[3]])

    def test_later_changes_to_the_variables_are_followed(self, tmp_path):
        machine = Machine(tmp_path, [1024, Card(1024, speed=1)])
        program = """if True:
            import json, os, isolate
            seen = []
            for change in {}, {"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}:
                os.environ.update(change)
                seen.append([device.uuid for device in isolate.devices()])
            print(json.dumps(seen))
        """
        slow, fast = machine.uuids
        assert run(machine, program) == [[fast, slow], [fast], [slow]]


@pytest.mark.parametrize(
    ("visible", "order", "cards"),
    [
        (None, None, [2, 1, 0, 3]),
        (None, "FASTEST_FIRST", [2, 1, 0, 3]),
        (None, "PCI_BUS_ID", [0, 1, 2, 3]),
        ("0", None, [2]),
        ("2,0", None, [0, 2]),
        ("2,0", "PCI_BUS_ID", [2, 0]),
        ("{0},{2}", None, [0, 2]),
    ],
)
def test_mixed_speeds_are_numbered_as_cuda_numbers_them(tmp_path, visible, order, cards):
    machine = Machine(tmp_path, [1024, Card(1024, speed=1), Card(1024, speed=2), 1024])
    assert_sees(look(machine, visible, order), [machine.uuids[card] for card in cards])


class TestMig:
    @pytest.fixture
    def machine(self, tmp_path):
        return Machine(tmp_path, [8192, Card(20480, mig=(5120, 10240))])

    @pytest.mark.parametrize(
        ("visible", "slices"),
        [
            ("{slices[1]}", [1]),
            ("{slices[1]:.12},{slices[0]}", [1, 0]),
            ("MIG-{1}/2/0", [1]),
            ("MIG-{1}/3/0", []),
            ("1", [0, 1]),
            ("{1}", [0, 1]),
            ("{1},{slices[0]}", []),
        ],
    )
    def test_names_select_slices(self, machine, visible, slices):
        assert_sees(look(machine, visible), [machine.slice_uuids[piece] for piece in slices])

    def test_slices_replace_their_card_and_have_their_own_memory(self, machine):
        seen = look(machine)
        assert_sees(seen, [machine.uuids[0], *machine.slice_uuids])
        assert [device.memory_total // MIB for device in seen.devices] == [8192, 5120, 10240]
        assert seen.warnings == []

    def test_sliced_card_may_be_the_fastest(self, tmp_path):
        machine = Machine(tmp_path, [8192, Card(20480, speed=1, mig=(5120, 10240))])
        assert_sees(look(machine, "1"), [machine.uuids[0]])


class TestMemory:
    def test_figures_exclude_the_drivers_reserve(self, tmp_path):
        machine = Machine(tmp_path, [Card(8000, name="Test card", reserved_mib=300, used_mib=200)])
        (device,) = look(machine).devices
        assert (device.name, device.memory_total, device.memory_free) == ("Test card", 7700 * MIB, 7500 * MIB)

    def test_each_call_reads_free_memory_anew(self, machine):
        program = """if True:
            import ctypes, isolate
            before = isolate.devices()[0].memory_free
            cuda = ctypes.CDLL("libcuda.so.1")
            assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0
            print(before - isolate.devices()[0].memory_free)
        """
        assert run(machine, program, visible="3") == 500 * MIB

    def test_card_without_figures_draws_on_system_ram(self, tmp_path):
        (device,) = look(Machine(tmp_path, [Card(1024, memory_info=False)])).devices
        assert 0 < device.memory_free <= device.memory_total == psutil.virtual_memory().total


class TestTrouble:
    @pytest.mark.skipif(
        bool(ctypes.util.find_library("nvidia-ml")) or os.path.exists("/dev/nvidiactl"),
        reason="this machine has an NVIDIA driver",
    )
    def test_no_driver_is_silent(self):
        seen = look(None, ask_cuda=False)
        assert (seen.devices, seen.warnings) == ([], [])

    def test_driver_without_cards_is_silent(self, tmp_path):
        seen = look(Machine(tmp_path, []))
        assert (seen.devices, seen.warnings) == ([], [])

    def test_mismatched_driver_warns_once(self, tmp_path):
        seen = look(Machine(tmp_path, [1024, 1024], driver="mismatch"))
        assert_sees(seen, [])
        (warning,) = seen.warnings
        assert "mismatch" in warning

    def test_broken_driver_is_silent_when_gpus_are_hidden(self, tmp_path):
        assert look(Machine(tmp_path, [1024], driver="mismatch"), "").warnings == []

    def test_cuda_that_does_not_start_warns_once(self, tmp_path):
        machine = Machine(tmp_path, [1024, 1024], driver="no_cuda")
        seen = look(machine, ask_cuda=False)
        assert seen.uuids == list(machine.uuids)
        (warning,) = seen.warnings
        assert "CUDA does not start" in warning

    @pytest.mark.parametrize(
        ("visible", "order", "cards"),
        [
            (None, None, [0, 2, 3, 4, 5]),
            ("2", None, [2]),
            ("1,2", "PCI_BUS_ID", [2]),
            ("{1},{2}", None, [2]),
        ],
    )
    def test_card_lost_beforehand_shifts_no_number(self, machine, visible, order, cards):
        machine.lose(1)
        seen = look(machine, visible, order)
        assert seen.uuids == [machine.uuids[card] for card in cards]
        (warning,) = seen.warnings
        assert "card 1" in warning and "lost" in warning

    def test_card_lost_between_calls_shifts_no_number(self, machine):
        program = """if True:
            import os, pathlib, isolate
            before = [device.index for device in isolate.devices()]
            pathlib.Path(os.environ["GPUSIM_DIR"], "lost-2").touch()
            print([before, [device.index for device in isolate.devices()]])
        """
        assert run(machine, program, visible="2,5") == [[0, 1], [1]]


@pytest.mark.parametrize("visible", [None, "1", "{1}"])
def test_caller_never_starts_cuda(tmp_path, visible):
    machine = Machine(tmp_path, [1024, Card(1024, speed=1)])
    seen = look(machine, visible, ask_cuda=False)
    assert seen.devices
    assert seen.pid not in [event.pid for event in machine.events("init")]
    assert machine.ledger() == []
