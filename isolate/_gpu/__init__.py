"""All that is NVIDIA's: NVML, which GPUs are visible, readings, bookings and MPS."""

from isolate import _context
from isolate._public import public
from isolate._system import processes

from . import mps_clients

# In every process that may end a trial's: the caller, the keeper, the template and a command's worker.
processes.before_signal.append(mps_clients.terminate)


@public
def device() -> str:
    """Return the device to compute on: "cuda:0", "cuda:<local rank>" or "cpu"."""
    if _context.worker:
        return f"cuda:{_context.worker.context.rank}" if _context.worker.context.gpus else "cpu"
    from .visibility import devices  # it loads NVML, which no worker needs

    return "cuda:0" if devices() else "cpu"


def own_memory(gpus: tuple[str, ...]) -> int:
    """Return what this process holds on the fullest of these GPUs; 0 if the driver does not say."""
    from . import nvml  # few workers ever need it

    return nvml.own_memory(gpus)
