"""How each framework is made to take its memory, and the many ways of saying that there was none."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from gpusim import MIB
from isolate import Fault, Settings, _context
from isolate._gpu import faults
from isolate._workers.child.frameworks import Frameworks
from isolate_backends import BUILT_IN, CuPyBackend, JaxBackend, TensorFlowBackend, TorchBackend

GIB = 1 << 30
CAPPED = {"gpus": ("GPU-a",), "memory_limit": 4 * GIB, "memory_total": 16 * GIB}
CLEAR, PERHAPS = Fault("gpu_memory"), Fault("gpu_memory", certain=False)
DRIVER, HANDLE = replace(CLEAR, by_driver=True), replace(PERHAPS, by_driver=True)
RESERVE = replace(CLEAR, keeps_reserve=True)
TEXTS = {
    "Triton Error [CUDA]: out of memory": DRIVER,
    "ncclUnhandledCudaError: Call to CUDA function failed.\nCuda failure 2 'out of memory'": DRIVER,
    "Last error:\nFailed to CUDA calloc 6291456 bytes": DRIVER,
    "Failed to launch the kernel. Status: out of memory": DRIVER,
    "CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has": Fault("gpu_memory", 1536 * MIB),
    "No valid config found!\nRESOURCE_EXHAUSTED: Out of memory while trying to allocate 95420720 bytes.": Fault(
        "gpu_memory", 95420720, keeps_reserve=True
    ),
    "ResourceExhaustedError: Graph execution error:\n\nOOM when allocating on device:GPU:0": RESERVE,
    "Failed copying input tensor: Dst tensor is not initialized.": RESERVE,
    "ResourceExhaustedError: OOM when allocating on device:CPU:0 by allocator cpu": Fault("host_memory"),
    "RESOURCE_EXHAUSTED: Out of memory allocating 281474976710656 bytes.": Fault("host_memory"),
    "GET was unable to find an engine to execute this computation": PERHAPS,
    "NOT_FOUND: No valid config found!": PERHAPS,
    "UNKNOWN: Failed to determine best cudnn convolution algorithm for: %cudnn-conv": PERHAPS,
    "INTERNAL: Failed to initialize BLAS support": HANDLE,
    "FAILED_PRECONDITION: DNN library initialization failed.": HANDLE,
    "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`": HANDLE,
    "CUDA error: no kernel image is available for execution on the device": Fault("hardware"),
    "CUDA error: CUDA-capable device(s) is/are busy or unavailable": Fault("hardware"),
    'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/CUDACachingAllocator.cpp":1154': CLEAR,
    "ResourceExhaustedError: Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY: out of memory": DRIVER,
    "RESOURCE_EXHAUSTED: Underlying backend ran out of memory trying to instantiate command buffer": DRIVER,
    "ResourceExhaustedError: Shared memory size limit exceeded: requested 131072, available: 101376": None,
    "Out of memory allocating 2,048 bytes (allocated so far: 1,024 bytes, limit set to: 3,000 bytes).": Fault(
        "gpu_memory", 3072
    ),
    "Out of memory allocating 2,048 bytes (allocated so far: 1,024 bytes, limit set to: 4,096 bytes).": DRIVER,
    "The server is busy or unavailable": None,
    "429 RESOURCE_EXHAUSTED: Quota exceeded": None,
}


def diagnose(error, gpus=("GPU-a",)):
    backends = [backend() for backend in BUILT_IN]
    return Frameworks(backends, backends, Settings(gpus=gpus), len).diagnose(error)


@pytest.fixture
def on_a_gpu(monkeypatch):
    trial = SimpleNamespace(context=_context.Context(gpus=("GPU-a",)))
    monkeypatch.setattr(_context, "worker", trial)


@pytest.mark.usefixtures("on_a_gpu")
@pytest.mark.parametrize(("text", "fault"), TEXTS.items())
def test_a_text_is_recognised_whoever_raised_or_printed_it(text, fault):
    assert diagnose(RuntimeError(text)) == diagnose(type("NotFoundError", (Exception,), {})(text)) == fault
    output = f"Traceback (most recent call last):\n{text}\n"
    found = [backend().diagnose_output(output) for backend in BUILT_IN] + [faults.of_text(output)]
    assert next(filter(None, found), None) == fault


def test_a_clear_cause_outranks_a_doubtful_one_and_the_cpu_has_no_doubts():
    class Unprintable(Exception):
        def __str__(self):
            raise ValueError

    outer, inner = RuntimeError("unable to find an engine"), Unprintable()
    outer.__cause__ = inner
    assert diagnose(outer) == PERHAPS and diagnose(outer, gpus=()) is None
    inner.__cause__ = RuntimeError("CUDA error: out of memory")
    assert diagnose(outer) == DRIVER
    assert diagnose(RuntimeError("RESOURCE_EXHAUSTED: Out of memory"), gpus=()) == Fault("host_memory")


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("inherited", "changed"),
    [
        ({}, {"PYTORCH_CUDA_ALLOC_CONF": "per_process_memory_fraction:0.250000"}),
        (
            {"PYTORCH_ALLOC_CONF": "per_process_memory_fraction:0.9,roundup_power2_divisions:[256:1,>:2]"},
            {
                "PYTORCH_ALLOC_CONF": "roundup_power2_divisions:[256:1,>:2],per_process_memory_fraction:0.250000"
            },
        ),
        ({"PYTORCH_CUDA_ALLOC_CONF": "per_process_memory_fraction: .1"}, {}),
    ],
)
def test_another_programs_torch_is_capped_by_the_variable_that_it_reads(inherited, changed):
    assert TorchBackend().program_environment(Settings(**CAPPED), inherited) == changed
    assert TorchBackend().program_environment(Settings(gpus=("GPU-a",)), inherited) == {}


@pytest.mark.parametrize(
    ("own", "limit"), [("0", 4 * GIB), ("1024", 1024), ("12.5%", 2 * GIB), ("90%", 4 * GIB), ("1GB", 4 * GIB)]
)
def test_cupy_gets_the_cap_or_the_users_own_lower_limit(monkeypatch, own, limit):
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", own)
    assert CuPyBackend().environment(Settings(**CAPPED)) == {"CUPY_GPU_MEMORY_LIMIT": str(limit)}
    assert CuPyBackend().environment(Settings(gpus=("GPU-a",))) == {}


def test_jax_grows_only_while_it_is_measured():
    def preallocation(**settings):
        return JaxBackend().environment(Settings(**settings)).get("XLA_PYTHON_CLIENT_PREALLOCATE")

    assert preallocation(**CAPPED) == "true" and preallocation(**CAPPED, measuring=True) == "false"
    assert preallocation(gpus=("GPU-a",)) is None


def test_tensorflow_grows_only_while_it_is_measured_or_cannot_be_capped():
    def growth(**settings):
        return TensorFlowBackend().environment(Settings(**settings)).get("TF_FORCE_GPU_ALLOW_GROWTH")

    assert growth(gpus=("GPU-a",), measuring=True) == growth(**CAPPED) == "true"
    assert growth(gpus=("GPU-a",)) is None


@pytest.mark.frameworks
@pytest.mark.slow
def test_what_fits_tensorflow_or_its_cap_fits_in_a_trial_and_its_context_is_measured(script, machine):
    gpus = machine([3072], kernels="skip", context_mib=150)
    running = script(
        """
        import subprocess
        def trial(sizes):
            import tensorflow as tf
            kept = [tf.fill([mib, MIB // 4], 1.0) for mib in sizes]
            return isolate.current().memory_limit, subprocess.getoutput("echo $TF_FORCE_GPU_ALLOW_GROWTH")
        tell(isolate.map(trial, [[300, 280, 700]]))  # neither this nor the next would fit with growth
        os.environ |= {"TF_GPU_ALLOCATOR": "cuda_malloc", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
        tell(isolate.map(trial, [[260, 520]] * 3, per_device=2, n_jobs=1))
        """,
        on=gpus,
    )
    alone, ((first, in_a_child), _, (last, _)) = running.finish()
    assert alone == [[None, ""]] and in_a_child == "true"
    assert first // MIB == 1536 - 640 and 1536 - 160 < last // MIB <= 1536 - 150
    assert gpus.ledger()[1].peak_bytes == first + 150 * MIB
    assert running.stderr.count("TF_GPU_ALLOCATOR is unset in trials that have a memory cap") == 1


@pytest.mark.frameworks
def test_torch_keeps_to_its_cap_and_to_its_share_of_the_cores(script, machine):
    running = script(
        """
        import torch
        from isolate_backends import TorchBackend
        def trial(_):
            from torch._inductor import config
            torch.cuda.init()
            before = TorchBackend().usage().refused
            try:
                torch.empty(1100 * MIB, dtype=torch.uint8, device="cuda")
            except torch.cuda.OutOfMemoryError:
                return config.compile_threads, before, TorchBackend().usage().refused
        tell(isolate.map(trial, range(2), memory="1GB", threads=7, n_jobs=1))  # the second finds it preloaded
        """,
        on=machine([8192]),
        env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    )
    assert running.finish() == [[[7, False, True]] * 2]
    assert running.stderr.count("PYTORCH_NO_CUDA_MEMORY_CACHING is unset") == 1


@pytest.mark.frameworks
@pytest.mark.slow
def test_jax_under_slurm_and_under_a_returned_keras_model(script, machine):
    slurm = {"JOB_ID": "1", "STEP_NODELIST": "localhost", "NTASKS": "4", "PROCID": "3", "LOCALID": "3"}
    running = script(
        """
        import jax, keras
        def card():
            rank = isolate.current().rank
            address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
            jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
            jax.distributed.shutdown()
            return jax.config.values["jax_cuda_visible_devices"]
        tell(isolate.launch(card, ranks=2, backend="jax"))

        def trial(_):
            from jaxlib import xla_client
            model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
            options = xla_client.generate_pjrt_gpu_plugin_options()
            names = "TF_FORCE_UNIFIED_MEMORY", "JAX_LOCAL_DEVICE_IDS"
            return model, options["preallocate"], *map(os.getenv, names)
        ((model, *rest),) = isolate.map(trial, [0], memory="1GB")
        tell([model.count_params(), *rest, jax.config.jax_platforms])
        """,
        on=machine([8192, 8192]),
        env={f"SLURM_{name}": value for name, value in slurm.items()}
        | {"KERAS_BACKEND": "jax", "TF_FORCE_UNIFIED_MEMORY": "1"},
    )
    assert running.finish() == [["0", "1"], [4, True, None, "0", "cpu"]]
    assert running.stderr.count("JAX in this process now uses the CPU only") == 1
    assert running.stderr.count("TF_FORCE_UNIFIED_MEMORY is unset") == 1
