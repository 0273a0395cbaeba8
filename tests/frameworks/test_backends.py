"""One contract that every backend passes, with the real frameworks.

The GPU tests run on the simulated driver, or on this machine's own cards if ISOLATE_TEST_REAL_GPUS=1.
"""

import os
import textwrap

import pytest

from gpusim import MIB

pytestmark = pytest.mark.frameworks

REAL = os.environ.get("ISOLATE_TEST_REAL_GPUS") == "1"

# The same few verbs, in each framework.
VERBS = {
    "torch": """
        import torch
        def take(mib): return torch.empty(mib * MIB, dtype=torch.uint8, device=isolate.device())
        def gpu_count(): return torch.cuda.device_count()
        def tensor(values): return torch.tensor(values).to(isolate.device())
        def draw(): return torch.rand(1).item()
        def threads(): return torch.get_num_threads()
        def lift_the_cap(): torch.cuda.set_per_process_memory_fraction(1.0)
        def usual_first_lines(): torch.cuda.is_available()
        def change_a_setting(): torch.set_default_dtype(torch.float64); torch.set_float32_matmul_precision("high")
        def setting_is_changed():
            return torch.ones(1).dtype is torch.float64 and torch.get_float32_matmul_precision() == "high"
        def exhaust_the_host(): torch.empty(1 << 50, dtype=torch.uint8)
    """,
    "tensorflow": """
        import tensorflow as tf
        def take(mib): return tf.fill([mib, MIB // 4], 1.0)
        def gpu_count(): return len(tf.config.list_logical_devices("GPU"))
        def tensor(values): return tf.identity(tf.constant(values))
        def draw(): return float(tf.random.uniform([]) + tf.random.get_global_generator().uniform([]))
        def threads(): return tf.config.threading.get_intra_op_parallelism_threads()
        def lift_the_cap():
            limit = tf.config.LogicalDeviceConfiguration(memory_limit=8000)
            tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], [limit])
        def usual_first_lines():
            for gpu in tf.config.list_physical_devices("GPU"):
                tf.config.experimental.set_memory_growth(gpu, True)
        def change_a_setting():
            tf.config.experimental.enable_tensor_float_32_execution(False)
            tf.keras.mixed_precision.set_global_policy("mixed_float16")
        def setting_is_changed():
            policy = tf.keras.mixed_precision.global_policy().name
            return policy == "mixed_float16" and not tf.config.experimental.tensor_float_32_execution_enabled()
        def exhaust_the_host(): tf.fill([1 << 48], 1.0)
    """,
    "jax": """
        import jax, numpy
        def take(mib): return jax.numpy.zeros(mib * MIB, "uint8").block_until_ready()
        def gpu_count(): return len(jax.devices("gpu"))
        def tensor(values): return jax.numpy.array(values)
        def draw(): return float(numpy.random.rand())  # JAX itself has no global generator
        def threads(): return int(os.environ["PJRT_NPROC"])
        def lift_the_cap(): os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.9"
        def usual_first_lines(): pass
        def change_a_setting(): jax.config.update("jax_enable_x64", True)
        def setting_is_changed(): return jax.numpy.ones(1).dtype == "float64"
        def exhaust_the_host(): jax.numpy.zeros(1 << 48, "uint8").block_until_ready()
    """,
}


@pytest.fixture(params=VERBS)
def framework(request):
    return request.param


@pytest.fixture
def run(script, framework):
    return lambda code, **settings: script(
        textwrap.dedent(VERBS[framework]) + textwrap.dedent(code), **settings
    )


@pytest.mark.slow("tensorflow")
def test_on_cpu_slots(run):
    (seeded, again, unseeded), facts, host_error = run("""
        def sweep(fn, points, **options):
            return isolate.map(fn, points, **{"devices": "cpu", "threads": 3, "on_error": "keep", **options})
        def drawn(_): return draw()
        tell([sweep(drawn, [0, 1], seed=1), sweep(drawn, [1, 0], seed=1, n_jobs=1, reuse=True), sweep(drawn, [0, 0])])
        change_a_setting()
        def trial(what):
            return (threads(), setting_is_changed(), tensor([1, 2])) if what == "facts" else exhaust_the_host()
        (count, changed, values), error = sweep(trial, ["facts", "exhaust"])
        tell([count, changed, values.tolist()])
        tell([type(error).__name__, str(error)])
    """).finish()
    assert seeded == again[::-1] and len({*seeded, *unseeded}) == 4
    assert facts == [3, True, [1, 2]]
    assert host_error[0] == "TrialFailed" and "host's memory" in host_error[1]


@pytest.mark.slow("tensorflow")
def test_on_gpus(run, framework, machine):
    if framework == "jax" and not REAL:
        pytest.skip("the simulated driver cannot run JAX")
    gpus = None if REAL else machine([16384, 16384, 16384], kernels="skip")
    running = run(
        """
        def trial(what):
            usual_first_lines() if what != "lift" else lift_the_cap()
            if what == "move":
                os.environ["CUDA_VISIBLE_DEVICES"] = "0"
            kept = take(3000 if what in ("greedy", "lift") else 1500)
            return gpu_count(), tensor([1.0, 2.0])

        devices = [device.index for device in isolate.devices()][-2:]
        points = ["greedy", "lift", "plain", "move", "plain"]
        results = isolate.map(trial, points, devices=devices, memory="2GB", on_error="keep")
        tell([type(value).__name__ for value in results[:2]] + [str(results[0])])
        tell([[count, values.tolist(), str(getattr(values, "device", "cpu"))] for count, values in results[2:]])
        tell([trial.peak_memory // MIB for trial in results.trials[2:]])
        reused = isolate.map(trial, ["plain"] * 2, devices=devices[:1], memory="2GB", per_device=1, reuse=True)
        free = isolate.map(trial, ["greedy"], devices=devices[:1])
        tell([trial.gpus[0] for sweep in (results, reused, free) for trial in sweep.trials])
        """,
        on=gpus,
    )
    failed, values, peaks, uuids = running.finish()
    assert failed[:2] == ["TrialOutOfMemory"] * 2 and "2.0 GiB, set by memory=" in failed[2]
    assert values == [[1, [1.0, 2.0], "cpu"]] * 3
    assert all(1500 <= peak <= 2048 for peak in peaks)
    assert running.stderr.count("tried to change CUDA_VISIBLE_DEVICES") == 1
    if gpus:
        *capped, uncapped = ledger = gpus.ledger()
        assert running.stderr.count("The cap stays") == 1
        assert len({context.pid for context in ledger} - {running.pid}) == len(ledger) == 7
        del uuids[5]  # two trials shared that process
        assert sorted(gpus.uuids[context.card] for context in ledger) == sorted(uuids)
        assert {context.card for context in ledger} == {1, 2}
        assert max(context.peak_bytes for context in capped) <= (2048 + 500) * MIB
        assert uncapped.peak_bytes >= (3000 + 500) * MIB


@pytest.mark.slow("tensorflow")
def test_a_gpu_that_cannot_be_used_is_said_once(run, machine):
    running = run(
        """
        def trial(_):
            usual_first_lines()
            if "torch" not in sys.modules:
                tensor([1.0])
        isolate.map(trial, range(2))
        """,
        on=machine([8192], driver="no_cuda"),
    )
    running.finish()
    assert running.stderr.count("IsolateWarning: Trials were given a GPU, but") == 1
