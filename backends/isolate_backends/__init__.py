"""The built-in backends. They use only isolate's public interface, and import no framework until it is in use."""

from .cupy import CuPyBackend
from .jax import JaxBackend
from .keras import KerasBackend
from .libraries import LIBRARIES
from .tensorflow import TensorFlowBackend
from .torch import TorchBackend

# Keras is first because its models are also PyTorch modules.
BUILT_IN = (KerasBackend, TorchBackend, TensorFlowBackend, JaxBackend, CuPyBackend)

__all__ = [
    "BUILT_IN",
    "LIBRARIES",
    "CuPyBackend",
    "JaxBackend",
    "KerasBackend",
    "TensorFlowBackend",
    "TorchBackend",
]
