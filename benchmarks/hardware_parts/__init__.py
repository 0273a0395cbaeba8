"""The parts of hardware.py. `python -m hardware_parts NAME` is how it starts one."""

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
ANYWHERE = ("gpu", "simulated", "cpu")
WITH_DRIVER = ("gpu", "simulated")
WITH_KERNELS = ("gpu", "cpu")


class Part(NamedTuple):
    name: str
    title: str
    call: str  # module.function, and perhaps an argument
    share: int  # of the time; about the seconds that it should take on a card
    needs: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ANYWHERE


def _contract(framework, share, kinds=ANYWHERE):
    title, call = f"The backend contract, {framework}", f"checks.contract {framework}"
    return Part(f"contract-{framework}", title, call, share, (framework, "pytest"), kinds)


_OUTSIDE, _ERRORS = "Memory outside the allocator", "A convolutional net under a cap"
# Slow and uncertain things come last in a part, and `throughput` fits itself to the time that is left.
PARTS = (
    Part("doctor", "isolate doctor", "checks.doctor", 40),
    _contract("torch", 20),
    _contract("tensorflow", 50),
    _contract("jax", 40, WITH_KERNELS),
    Part("templates", "Preloaded libraries, and the card in their forks", "checks.templates", 35),
    Part("start", "Starting CUDA and leaving it", "driver.start", 15, kinds=WITH_DRIVER),
    Part("nvml", "What NVML sees", "driver.readings", 20, kinds=WITH_DRIVER),
    Part("outside-torch", f"{_OUTSIDE}, torch", "memory.outside_torch", 35, ("torch",)),
    Part("outside-jax", f"{_OUTSIDE}, jax", "memory.outside_jax", 15, ("jax",), WITH_KERNELS),
    Part("errors-torch", f"{_ERRORS}, torch", "memory.errors torch", 15, ("torch",), WITH_KERNELS),
    Part("errors-jax", f"{_ERRORS}, jax", "memory.errors jax", 25, ("jax",), WITH_KERNELS),
    Part("caps-torch", "Whether the cap holds, torch", "memory.caps_torch", 20, ("torch",), WITH_DRIVER),
    Part("caps-jax", "Whether the cap holds, jax", "memory.caps_jax", 18, ("jax",), ("gpu",)),
    Part("peak", "peak_memory and the card's size", "memory.peak", 12, ("torch",)),
    Part("throughput", "Trials per hour on one card", "throughput.compare", 170, ("torch",)),
)
