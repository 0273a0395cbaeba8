"""Keras 3. Its framework's backend pins and caps; this one seeds it and brings its models home."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from isolate import Backend, IsolateWarning, current, devices

from .tensorflow import is_started


class KerasBackend(Backend):
    name = "keras"
    module = "keras"

    def seed(self, seed: int) -> None:
        # Keras draws from `random` when it makes its global generator, so dropping that is enough.
        state = sys.modules.get("keras.src.backend.common.global_state")
        if state:
            state.set_global_attribute("global_seed_generator", None)
            if state.get_global_attribute("global_random_seed") is not None:
                state.set_global_attribute("global_random_seed", random.Random(seed).getrandbits(31))

    def capture(self) -> Any:
        import keras

        if not hasattr(keras, "config"):
            return None
        config = keras.config
        return config.floatx(), config.epsilon(), config.image_data_format(), config.dtype_policy().name

    def restore(self, state: Any) -> None:
        import keras

        config = keras.config
        setters = config.set_floatx, config.set_epsilon, config.set_image_data_format, config.set_dtype_policy
        for setter, wanted, now in zip(setters, state, self.capture(), strict=True):
            if wanted != now:
                setter(wanted)

    def reduce(self, obj: Any, returning: bool) -> Any:
        import keras

        if isinstance(obj, keras.Model) and hasattr(keras, "config"):
            return _load, _saved(obj)
        if returning and type(obj) is keras.callbacks.History:
            saved = None
            with contextlib.suppress(Exception):  # the numbers matter more than the model
                saved = _saved(obj.model)
            return _history, (keras.backend.backend(), obj.history, obj.epoch, obj.params, saved)
        if returning and hasattr(keras, "Variable") and isinstance(obj, keras.Variable):
            return obj.numpy().__reduce__()
        return NotImplemented


def _saved(model: Any) -> tuple[str, bytes, dict[str, Any]]:
    import keras

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(folder, "model.keras")
        model.save(path)
        return keras.backend.backend(), path.read_bytes(), _custom_objects(model)


def _custom_objects(model: Any) -> dict[str, Any]:
    """Find the user's layers, losses and functions, which loading cannot look up by name."""
    import keras

    found: dict[str, Any] = {}
    seen: set[int] = set()
    stack = [model, getattr(getattr(model, "_compile_config", None), "config", None)]
    while stack:
        obj = stack.pop()
        if id(obj) in seen:
            continue
        seen.add(id(obj))
        if isinstance(obj, (list, tuple, dict)):
            stack += obj.values() if isinstance(obj, dict) else obj
            continue
        kind: Any = obj if hasattr(obj, "__code__") else type(obj)
        from_keras = any(str(base.__module__).startswith("keras.") for base in type(obj).__mro__)
        if from_keras or kind is obj:
            if not str(kind.__module__).startswith("keras."):
                found[keras.saving.get_registered_name(kind)] = found[kind.__name__] = kind
            stack += vars(obj).values() if from_keras and hasattr(obj, "__dict__") else ()
    return found


def _import_keras(backend: str) -> Any:
    """Import Keras on the trial's backend, unless this process has chosen one: the default may be missing."""
    unset = "keras" not in sys.modules and "KERAS_BACKEND" not in os.environ
    if unset:
        os.environ["KERAS_BACKEND"] = backend
    try:
        import keras
    finally:
        if unset:
            del os.environ["KERAS_BACKEND"]
    return keras


@contextlib.contextmanager
def _on_host(keras: Any) -> Iterator[None]:
    if keras.backend.backend() == "tensorflow" and not is_started() and devices():
        import tensorflow as tf

        # Starting TensorFlow opens every visible GPU and fills the first, whatever device is asked for.
        if tf.config.get_visible_devices("GPU"):
            tf.config.set_visible_devices([], "GPU")
            warnings.warn(
                "A Keras model came back from a trial. To load it without taking the GPUs, TensorFlow in "
                "this process now uses the CPU only. To avoid that, return model.get_weights() or a path.",
                IsolateWarning,
                stacklevel=2,
            )
    with keras.device("cpu"):
        yield


def _load(backend: str, archive: bytes, custom_objects: dict[str, Any]) -> Any:
    keras = _import_keras(backend)
    placement = _on_host(keras) if current().index is None else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as folder, placement:
        path = Path(folder, "model.keras")
        path.write_bytes(archive)
        return keras.saving.load_model(path, custom_objects=custom_objects, safe_mode=False)


@functools.cache
def _history_class(backend: str) -> Any:
    class History(_import_keras(backend).callbacks.History):  # type: ignore[misc]
        """Rebuilds its model only if asked: most callers want the numbers, and no framework started."""

        saved: tuple[str, bytes, dict[str, Any]] | None = None

        @property
        def model(self) -> Any:
            if self.saved:
                self.set_model(_load(*self.saved))
                self.saved = None
            return super().model

        def __reduce__(self) -> tuple[Any, ...]:
            return _history, (backend, self.history, self.epoch, self.params, self.saved)

    return History


def _history(backend: str, history: Any, epoch: Any, params: Any, saved: Any) -> Any:
    rebuilt = _history_class(backend)()
    rebuilt.history, rebuilt.epoch, rebuilt.params, rebuilt.saved = history, epoch, params, saved
    return rebuilt
