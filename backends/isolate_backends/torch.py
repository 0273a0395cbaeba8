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
from collections.abc import Callable, Collection, Sequence
from types import FunctionType
from typing import Any

from isolate import Backend, Fault, Settings, Usage, device

from . import torch_settings

_UNITS = {"bytes": 0, "KiB": 10, "MiB": 20, "GiB": 30}
_SHARE_FROM = 1 << 16
_kept_alive: list[Any] = []
_warn: list[Callable[[str], None]] = [Settings().warn]


class TorchBackend(Backend):
    name = "torch"
    module = "torch"
    hosts_rendezvous = True
    carries = (
        *("torch.*seed*", "torch.*set_rng_state*", "torch.set_default_*", "torch.*set_grad_enabled"),
        *(
            "torch.use_deterministic_algorithms",
            "torch.set_float32_matmul_precision",
            "torch.*set_printoptions",
        ),
        *(
            "torch.*set_detect_anomaly",
            "torch.serialization.add_safe_globals",
            "torch.backends.cuda.enable_*_sdp",
        ),
        *("torch.multiprocessing.set_sharing_strategy", "torch.set_autocast_*", "torch.*inference_mode"),
        # A trial's own are set by isolate.
        *(
            "torch.set_num_*threads",
            "torch.cuda.set_device",
            "torch.cuda.*set_per_process_*",
            "torch.cuda.init",
        ),
    )

    def configure(self, settings: Settings) -> None:
        import torch

        _warn[0] = settings.warn
        if settings.threads and torch.get_num_threads() != settings.threads:
            torch.set_num_threads(settings.threads)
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
        if os.environ.get("CUDA_VISIBLE_DEVICES") != "":  # queueing it reads source files: milliseconds
            torch.cuda.manual_seed_all(seed)

    def save_random(self) -> Callable[[], object]:
        import torch

        state = torch.default_generator.get_state()
        return lambda: torch.default_generator.set_state(state)

    def random_state(self) -> Any:
        import torch

        return bytes(torch.default_generator.get_state().tolist())

    def capture(self) -> Any:
        return torch_settings.read()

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
        return Usage(peak, max(map(torch.cuda.memory_reserved, indices)))

    def diagnose(self, error: BaseException) -> Fault | None:
        if not isinstance(error, RuntimeError):
            return None
        text = str(error)
        if "DefaultCPUAllocator" in text:
            return Fault("host_memory")
        if type(error).__name__ == "OutOfMemoryError" and type(error).__module__.startswith("torch"):
            asked = re.search(r"Tried to allocate ([\d.]+) (bytes|[KMG]iB)", text)
            return Fault("gpu_memory", int(float(asked[1]) * 2 ** _UNITS[asked[2]]) if asked else 0)
        return None

    def reduce(self, obj: Any, returning: bool) -> Any:
        import torch

        kind = type(obj)
        if kind is torch.Tensor and _is_small_view(obj, returning):
            # Plain pickle would write the whole storage of a view.
            return _same, (obj.detach().cpu().clone().requires_grad_(obj.requires_grad),)
        if kind is torch.storage.TypedStorage:
            return _typed, (obj._untyped_storage, obj.dtype)
        # Reducing storages, not tensors, keeps views and tied weights sharing their memory.
        if kind is torch.UntypedStorage and obj.device.type in ("cpu", "cuda"):
            if not returning and obj.device.type == "cpu" and (shared := _shared_file(obj)):
                return _shared_storage, (*shared, obj.nbytes(), obj.clone())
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

    def allocate(self, nbytes: int, on_gpu: bool) -> None:
        import torch

        if on_gpu and not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no GPU: install a CUDA build that suits the driver")
        torch.empty(nbytes, dtype=torch.uint8, device=device())

    def is_generator(self, obj: Any) -> bool:
        import torch

        return type(obj) is torch.Generator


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
    for index, fraction in limits.items():
        torch.cuda.set_per_process_memory_fraction(fraction, index)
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
        store = torch.distributed.TCPStore(
            "127.0.0.1",
            int(os.environ["MASTER_PORT"]),
            is_master=True,
            timeout=datetime.timedelta(minutes=5),
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=fd,
        )
        _kept_alive.append(store)


def _is_small_view(tensor: Any, returning: bool) -> bool:
    import torch

    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return False
    return bool(returning and tensor.untyped_storage().nbytes() > 2 * tensor.nbytes + _SHARE_FROM)


def _shared_file(storage: Any) -> tuple[str, str, int] | None:
    """Return the machine, the path and the inode under which other processes can map a shared storage."""
    with contextlib.suppress(RuntimeError, OSError):  # it has no descriptor
        if storage.is_shared() and storage.nbytes():
            path = f"/proc/{os.getpid()}/fd/{storage._get_shared_fd()}"
            return socket.gethostname(), path, os.stat(path).st_ino
    return None


def _shared_storage(host: str, path: str, inode: int, nbytes: int, copy: Any) -> Any:
    import torch

    if host != socket.gethostname():
        _warn[0](
            "A tensor in shared memory reaches other machines as a copy. Fix: return what trials write to it."
        )
        return copy
    with contextlib.suppress(OSError):  # the caller has dropped it, so nobody will look at it again
        if os.stat(path).st_ino == inode:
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
