"""PyTorch."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import io
import os
import pickle
import re
import socket
import sys
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from types import FunctionType
from typing import Any

from isolate import Backend, Fault, Settings, Usage, device

from . import torch_settings
from .common import CapBreakers, requested, reveal_opening

_CAP_BREAKERS = CapBreakers("PYTORCH_NO_CUDA_MEMORY_CACHING")
_ALLOCATOR_OPTIONS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # it reads the first that is set
_FRACTION = "per_process_memory_fraction"
_COMPILE_THREADS = "TORCHINDUCTOR_COMPILE_THREADS"
_MOST_COMPILE_THREADS = 32  # Inductor's own limit
# cuDNN says the same when no plan's workspace fits and when there is no plan at all.
_PERHAPS_MEMORY = ("unable to find an engine", "Unable to find a valid cuDNN algorithm")
# On MIG and Jetson the allocator trips over NVML while it words its out-of-memory error.
_UNWORDED = re.compile(r"NVML_SUCCESS == r INTERNAL ASSERT FAILED.*CUDACachingAllocator")
_SHARE_FROM = 1 << 16
# Only the usual width of each kind, since any other would be read as the same numbers and share a seed.
_READ_AS = {"float32": "float64", "int64": "int64", "bool": "bool"}
_kept_alive: list[Any] = []


class TorchBackend(Backend):
    name = "torch"
    module = "torch"
    hosts_rendezvous = True
    carries = (
        "torch.*seed*",
        "torch.*set_rng_state*",
        "torch.set_default_*",
        "torch.*set_grad_enabled",
        "torch.use_deterministic_algorithms",
        "torch.set_float32_matmul_precision",
        "torch.*set_printoptions",
        "torch.*set_detect_anomaly",
        "torch.serialization.add_safe_globals",
        "torch.backends.cuda.enable_*_sdp",
        "torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp",
        "torch.backends.cuda.preferred_blas_library",
        "torch.multiprocessing.set_sharing_strategy",
        "torch.set_autocast_*",
        "torch.*inference_mode",
        "torch.cuda.set_device",
    )
    per_process = ("torch.set_num_*threads", "torch.cuda.*set_per_process_*", "torch.cuda.init")

    def environment(self, settings: Settings) -> Mapping[str, str | None]:
        variables = _CAP_BREAKERS.remove() if settings.memory_limit else {}
        if settings.threads and _COMPILE_THREADS not in os.environ:
            variables[_COMPILE_THREADS] = str(min(settings.threads, _MOST_COMPILE_THREADS))
        return variables

    def program_environment(
        self, settings: Settings, inherited: Mapping[str, str]
    ) -> Mapping[str, str | None]:
        if not settings.memory_limit or _installed_release() < (2, 10):  # older ones refuse the option
            return {}
        name = next((name for name in _ALLOCATOR_OPTIONS if name in inherited), _ALLOCATOR_OPTIONS[0])
        given, fraction = inherited.get(name, ""), min(1.0, settings.memory_limit / settings.memory_total)
        if any(float(own) <= fraction for own in re.findall(rf"{_FRACTION}\s*:\s*(\d*\.?\d+)", given)[-1:]):
            return {}
        options = [option for option in given.split(",") if option.strip() and _FRACTION not in option]
        return {name: ",".join([*options, f"{_FRACTION}:{fraction:.6f}"])}

    def configure(self, settings: Settings) -> None:
        import torch

        if settings.threads and torch.get_num_threads() != settings.threads:
            torch.set_num_threads(settings.threads)
        inductor: Any = sys.modules.get("torch._inductor.config")
        if inductor and _COMPILE_THREADS in os.environ:  # it was preloaded before the variable was set
            inductor.compile_threads = int(os.environ[_COMPILE_THREADS])
        if settings.rendezvous_fd is not None:
            _host_rendezvous(settings.rendezvous_fd)
        if not settings.gpus:
            return
        if not torch.backends.cuda.is_built():
            settings.warn(
                f"Trials were given a GPU, but PyTorch {torch.__version__} is built without CUDA and can use "
                "only the CPU. Install a CUDA build, or pass devices='cpu'."
            )
            return
        _notice_broken_cuda(settings)
        if settings.memory_limit:
            # At first use, so that a trial that never wants the GPU never starts CUDA.
            getattr(torch.cuda, "_lazy_call", lambda now: now())(lambda: _cap(settings))
        if settings.world_size > 1 and torch.cuda.is_available():
            torch.cuda.set_device(settings.rank)

    def seed(self, seed: int) -> None:
        import torch

        torch.default_generator.manual_seed(seed)
        if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):  # queueing it takes milliseconds
            torch.cuda.manual_seed_all(seed)

    def save_random(self) -> Callable[[], object]:
        import torch

        state, seed = torch.default_generator.get_state(), torch.initial_seed()
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None

        def restore() -> None:
            if on_gpus is not None:
                torch.cuda.set_rng_state_all(on_gpus)
            elif torch.initial_seed() != seed:  # reading them would have started CUDA; they had drawn nothing
                torch.cuda.manual_seed_all(seed)
            torch.default_generator.set_state(state)

        return restore

    def random_state(self) -> Any:
        import torch

        return bytes(torch.default_generator.get_state().tolist())

    def advance_random(self) -> None:
        import torch

        torch.rand((), device="cpu", dtype=torch.float32)

    def chosen_gpus(self) -> Sequence[int]:
        import torch

        default = torch_settings.default_device()
        if default is not None and default.type == "cuda" and default.index:
            return [default.index]
        # The first GPU is current by default, so it shows no choice.
        return [index] if torch.cuda.is_initialized() and (index := torch.cuda.current_device()) else []

    def capture(self) -> Any:
        return torch_settings.read()

    def inputs(self, names: Collection[str]) -> Mapping[str, Any]:
        harmless = ("anomalies", "printing", "sharing", "safe globals")
        state = {name: value for name, value in self.capture().items() if name not in harmless}
        usual = torch_settings.USUAL.items()
        return {name: value for name, value in state.items() if (name, value) not in usual}

    def reveal_files(self) -> None:
        import torch

        # What torch.save uses for a path.
        reveal_opening(torch.serialization._open_zipfile_writer_file, lambda *_, **__: os.O_WRONLY)

    def restore(self, state: Any) -> None:
        torch_settings.write(state)

    def preload(self, names: Collection[str]) -> Sequence[str]:
        # The first optimizer imports it, which takes seconds.
        return ["torch._dynamo"] if "optim" in names or "zero_grad" in names else []

    def begin(self) -> None:
        import torch

        for index in _devices_in_use():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(index)

    def finish(self) -> None:
        import torch

        for index in _devices_in_use():  # kernels are asynchronous: their errors belong to this trial
            torch.cuda.synchronize(index)

    def usage(self) -> Usage | None:
        import torch

        if not torch.cuda.is_initialized():
            return None
        indices = range(torch.cuda.device_count())
        peak = max(map(torch.cuda.max_memory_reserved, indices))
        refused = any(torch.cuda.memory_stats(index).get("num_ooms") for index in indices)
        return Usage(peak, max(map(torch.cuda.memory_reserved, indices)), refused)

    def diagnose(self, error: BaseException) -> Fault | None:
        text = str(error)
        if type(error).__name__ == "OutOfMemoryError" and type(error).__module__.startswith("torch"):
            return Fault("gpu_memory", requested(text))
        return self.diagnose_output(text)

    def diagnose_output(self, text: str) -> Fault | None:
        if "DefaultCPUAllocator" in text:
            return Fault("host_memory")
        if (start := text.rfind("CUDA out of memory")) >= 0:
            return Fault("gpu_memory", requested(text[start:]))
        if _UNWORDED.search(text):
            return Fault("gpu_memory")
        return Fault("gpu_memory", certain=False) if any(hint in text for hint in _PERHAPS_MEMORY) else None

    def reduce(self, obj: Any, returning: bool) -> Any:
        import torch

        kind = type(obj)
        if isinstance(obj, torch.Tensor) and not returning and any(hooks := _hooks_of(obj)):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that PyTorch's own pickling drops them
                make, arguments = obj.__reduce_ex__(5)[:2]
            return make, arguments, hooks, None, None, _add_hooks
        if kind is torch.Tensor and _is_small_view(obj, returning):
            # Plain pickle would write the whole storage of a view.
            return _same, (obj.detach().cpu().clone().requires_grad_(obj.requires_grad),)
        if kind is torch.storage.TypedStorage:
            return _typed, (obj._untyped_storage, obj.dtype)
        # Reducing storages, not tensors, keeps views and tied weights sharing their memory.
        if kind is torch.UntypedStorage and obj.device.type in ("cpu", "cuda"):
            if not returning and obj.device.type == "cpu" and obj.is_shared() and obj.nbytes():
                if shared := _shared_file(obj):
                    return _shared_storage, (*shared, obj.nbytes(), obj.clone())
                return _same, (obj.clone(),)  # a trial's writes to it are lost, as to any other copy
            on_host = obj.cpu()
            content: Any = (ctypes.c_char * on_host.nbytes()).from_address(on_host.data_ptr() or 1)
            content.owner = on_host
            return _storage, (pickle.PickleBuffer(content), obj.device.type == "cuda" and not returning)
        if isinstance(obj, (torch.jit.ScriptModule, torch.jit.ScriptFunction)):
            file = io.BytesIO()
            torch.jit.save(obj, file)
            return _scripted, (file.getvalue(), returning)
        if kind is FunctionType and obj.__globals__.get("__name__") == "torch._dynamo.eval_frame":
            # What torch.compile made; its closure holds the decorator, with the user's options.
            cells = dict(zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True))
            if "self" in cells and hasattr(obj, "_torchdynamo_orig_callable"):
                return _call, (cells["self"].cell_contents, obj._torchdynamo_orig_callable)
        if obj is torch.default_generator:
            return getattr, (torch, "default_generator")
        return NotImplemented

    def read_tensor(self, obj: Any) -> tuple[Any, tuple[Any, ...]] | None:
        # By their methods, which other frameworks have copied. Seeds and stored keys follow the answer.
        if hasattr(obj, "__dlpack__") and hasattr(obj, "detach"):
            traits = getattr(obj, "requires_grad", None), getattr(obj, "is_cuda", None)
            return obj.detach().cpu(), traits
        return _read_storage(obj) if hasattr(obj, "_untyped_storage") else None

    def allocate(self, nbytes: int, on_gpu: bool) -> None:
        import torch

        if on_gpu and not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no GPU: install a CUDA build that suits the driver")
        torch.empty(nbytes, dtype=torch.uint8, device=device())

    def is_generator(self, obj: Any) -> bool:
        import torch

        return type(obj) is torch.Generator


def _installed_release() -> tuple[int, ...]:
    from importlib import metadata

    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version("torch"))[:2]))
    except metadata.PackageNotFoundError:
        return ()


def _devices_in_use() -> list[int]:
    import torch

    if not torch.cuda.is_initialized():
        return []
    return [index for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(index)]


def _cap(settings: Settings) -> None:
    import torch

    assert settings.memory_limit
    limits = {
        index: min(1.0, settings.memory_limit / torch.cuda.get_device_properties(index).total_memory)
        for index in ([settings.rank] if settings.world_size > 1 else range(len(settings.gpus)))
    }
    _CAP_BREAKERS.mention(settings)
    current = torch.cuda.current_device()
    # Up to PyTorch 2.9 this also makes the device current, so the current one goes last.
    for index in sorted(limits, key=lambda index: index == current):
        torch.cuda.set_per_process_memory_fraction(limits[index], index)
    if set_fraction := getattr(torch._C, "_cuda_setMemoryFraction", None):

        def at_most(fraction: float, index: int) -> None:
            if fraction > limits.get(index, 1.0):
                settings.warn("A trial asked PyTorch for more GPU memory than its cap. The cap stays.")
            set_fraction(min(fraction, limits.get(index, 1.0)), index)

        torch._C._cuda_setMemoryFraction = at_most


def _notice_broken_cuda(settings: Settings) -> None:
    """Speak up when `torch.cuda.is_available()` is about to send a trial to the CPU."""
    import torch

    if count := getattr(torch._C, "_cuda_getDeviceCount", None):
        pid = os.getpid()

        def counted() -> int:
            found: int = count()
            if not found and os.getpid() == pid:
                settings.warn(
                    f"Trials were given a GPU, but PyTorch {torch.__version__} cannot start CUDA and can use "
                    "only the CPU. The driver may be broken or too old for it: run `isolate doctor`."
                )
            return found

        torch._C._cuda_getDeviceCount = counted


def _host_rendezvous(fd: int) -> None:
    """Serve the store on our loopback socket. `init_process_group` finds it there and shares it."""
    import torch.distributed

    if torch.distributed.is_available():
        # Before 2.8 the libuv server cannot take over a socket.
        server = {"use_libuv": False} if torch.__version__ < "2.8" else {}
        store = torch.distributed.TCPStore(
            "127.0.0.1",
            int(os.environ["MASTER_PORT"]),
            is_master=True,
            timeout=datetime.timedelta(minutes=5),
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=fd,
            **server,
        )
        _kept_alive.append(store)


def _hooks_of(tensor: Any) -> list[list[Any]]:
    names = ("_backward_hooks", "_post_accumulate_grad_hooks")
    return [list((getattr(tensor, name, None) or {}).values()) for name in names]


def _add_hooks(tensor: Any, hooks: list[list[Any]]) -> None:
    for hook in hooks[0]:
        tensor.register_hook(hook)
    for hook in hooks[1]:
        tensor.register_post_accumulate_grad_hook(hook)


def _is_small_view(tensor: Any, returning: bool) -> bool:
    import torch

    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return False
    return bool(returning and tensor.untyped_storage().nbytes() > 2 * tensor.nbytes + _SHARE_FROM)


def _read_storage(storage: Any) -> tuple[Any, tuple[()]] | None:
    """Return its numbers as NumPy would read them one by one, which takes 0.1 ms for each."""
    import numpy

    width, raw = str(storage.dtype).rpartition(".")[2], storage._untyped_storage
    if width not in _READ_AS or not raw.data_ptr() or raw.nbytes() >= 1 << 31:
        return None
    on_host = raw.cpu()
    numbers = numpy.frombuffer(ctypes.string_at(on_host.data_ptr(), on_host.nbytes()), width)
    return numbers.astype(_READ_AS[width]), ()


def _shared_file(storage: Any) -> tuple[str, str, int] | None:
    """Return the machine, the path and the inode under which other processes can map a shared storage."""
    with contextlib.suppress(RuntimeError, OSError):  # it has no descriptor, or this is not Linux
        path = f"/proc/{os.getpid()}/fd/{storage._get_shared_fd()}"
        return socket.gethostname(), path, os.stat(path).st_ino
    return None


def _shared_storage(host: str, path: str, inode: int, nbytes: int, copy: Any) -> Any:
    import torch

    with contextlib.suppress(OSError):  # the caller has dropped it, so nobody will look at it again
        if host == socket.gethostname() and os.stat(path).st_ino == inode:
            return torch.UntypedStorage.from_file(path, True, nbytes)
    return copy


def _same(value: Any) -> Any:
    return value


def _call(function: Any, argument: Any) -> Any:
    return function(argument)


def _scripted(archive: bytes, on_host: bool) -> Any:
    import torch

    return torch.jit.load(io.BytesIO(archive), map_location="cpu" if on_host else None)


def _typed(storage: Any, dtype: Any) -> Any:
    import torch

    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _storage(content: Any, to_gpu: bool) -> Any:
    import torch

    if not len(content):
        return torch.UntypedStorage(0)
    data = torch.frombuffer(content, dtype=torch.uint8)
    if to_gpu:
        data = data.to(device())
    elif isinstance(content, bytearray):  # not shared with anyone, so it may as well be resizable
        data = data.clone()
    return data.untyped_storage()
