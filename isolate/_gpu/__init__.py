"""All that is NVIDIA's: NVML, which GPUs are visible, readings, bookings and MPS."""

from isolate import _context
from isolate._public import public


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
