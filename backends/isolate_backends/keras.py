"""Keras 3. Its framework's backend pins and caps; this one seeds it and brings its models home."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from isolate import Backend, IsolateWarning, current, devices

from . import keras_models
from .common import is_users
from .jax import is_started as jax_is_started
from .tensorflow import is_started as tensorflow_is_started

_KERAS_OWN = re.compile(r"_.*|name|built|compiled|history|loss|optimizer|activity_regularizer|\w+_function")


class KerasBackend(Backend):
    name = "keras"
    module = "keras"
    variables = dict.fromkeys(("KERAS_BACKEND",))
    carries = (
        "keras.*set_random_seed",
        "keras.*set_floatx",
        "keras.*set_epsilon",
        "keras.*set_image_data_format",
        "keras.*set_*_policy",
        "keras.*register_keras_serializable",
        "keras.*_interactive_logging",
    )

    def seed(self, seed: int) -> None:
        # Keras draws from `random` when it makes its global generator, so dropping that is enough.
        state = sys.modules.get("keras.src.backend.common.global_state")
        if state:
            state.set_global_attribute("global_seed_generator", None)
            if state.get_global_attribute("global_random_seed") is not None:
                state.set_global_attribute("global_random_seed", random.Random(seed).getrandbits(31))

    def save_random(self) -> Callable[[], object]:
        state: Any = sys.modules.get("keras.src.backend.common.global_state")
        names = ("global_seed_generator", "global_random_seed") if state else ()
        saved = {name: state.get_global_attribute(name) for name in names}
        return lambda: [state.set_global_attribute(name, value) for name, value in saved.items()]

    def capture(self) -> Any:
        import keras

        if not hasattr(keras, "config"):
            return None
        registered = keras.saving.get_custom_objects().items()
        custom = {name: value for name, value in registered if is_users(value)}
        return custom | {"": [read() for read, _ in _settings(keras.config)]}

    def inputs(self, names: Collection[str]) -> Mapping[str, Any]:
        read = (self.capture() or {}).get("", ())
        return dict(zip(("floatx", "epsilon", "image format", "dtype policy"), read, strict=False))

    def restore(self, state: Any) -> None:
        import keras

        custom = dict(state)
        for (read, write), wanted in zip(_settings(keras.config), custom.pop(""), strict=True):
            if wanted != read():
                write(wanted)
        for name, value in custom.items():
            package, mark, short = name.partition(">")
            if mark:
                keras.saving.register_keras_serializable(package, short)(value)
            keras.saving.get_custom_objects()[name] = value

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

    def read_model(self, obj: Any) -> Mapping[str, Any] | None:
        return keras_models.read(obj)


def _settings(config: Any) -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    def set_logging(on: bool) -> None:
        (config.enable_interactive_logging if on else config.disable_interactive_logging)()

    return [
        (config.floatx, config.set_floatx),
        (config.epsilon, config.set_epsilon),
        (config.image_data_format, config.set_image_data_format),
        (lambda: config.dtype_policy().name, config.set_dtype_policy),
        (config.is_interactive_logging_enabled, set_logging),
    ]


def _own_attributes(model: Any) -> list[dict[str, Any]]:
    """Return what each layer of the user's holds beside its weights. An archive has only `get_config`."""
    import numpy

    def plain(value: Any) -> Any:
        if isinstance(value, (list, tuple, dict)):  # Keras keeps them as subclasses of its own
            kind = next(kind for kind in (list, tuple, dict) if isinstance(value, kind))
            items = {k: plain(v) for k, v in (value.items() if isinstance(value, dict) else enumerate(value))}
            if any(item is ... for item in items.values()):
                return ...
            return items if kind is dict else kind(items.values())
        return (
            value
            if value is None or isinstance(value, (int, float, str, numpy.ndarray, numpy.generic))
            else ...
        )

    def of(layer: Any) -> dict[str, Any]:
        own = {name: plain(v) for name, v in vars(layer).items() if not _KERAS_OWN.fullmatch(name)}
        return {name: value for name, value in own.items() if value is not ...}

    return [of(layer) if is_users(type(layer)) else {} for layer in model._flatten_layers()]


def _saved(model: Any) -> tuple[Any, ...]:
    import keras

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(folder, "model.keras")
        model.save(path)
        return keras.backend.backend(), path.read_bytes(), _custom_objects(model), _own_attributes(model)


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
    # Starting TensorFlow or JAX opens every visible GPU and fills one, whatever device is asked for.
    if framework := _confine_to_cpu(keras.backend.backend()):
        warnings.warn(
            f"A Keras model came back from a trial. To load it without taking the GPUs, {framework} in "
            "this process now uses the CPU only. To avoid that, return model.get_weights() or a path.",
            IsolateWarning,
            stacklevel=2,
        )
    with keras.device("cpu"):
        yield


def _confine_to_cpu(backend: str) -> str | None:
    """Hide the GPUs from a framework that has not started. Return its name if that changed anything."""
    if backend == "tensorflow" and not tensorflow_is_started() and devices():
        import tensorflow as tf

        if tf.config.get_visible_devices("GPU"):
            tf.config.set_visible_devices([], "GPU")
            return "TensorFlow"
    if backend == "jax" and not jax_is_started() and devices():
        import jax

        if jax.config.jax_platforms != "cpu":
            jax.config.update("jax_platforms", "cpu")
            return "JAX"
    return None


def _load(backend: str, archive: bytes, custom_objects: dict[str, Any], attributes: Any = ()) -> Any:
    keras = _import_keras(backend)
    placement = _on_host(keras) if current().index is None else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as folder, placement:
        path = Path(folder, "model.keras")
        path.write_bytes(archive)
        model = keras.saving.load_model(path, custom_objects=custom_objects, safe_mode=False)
    for layer, own in zip(model._flatten_layers(), attributes, strict=False):
        for name, value in own.items():
            setattr(layer, name, value)
    return model


@functools.cache
def _history_class(backend: str) -> Any:
    class History(_import_keras(backend).callbacks.History):  # type: ignore[misc]
        """Rebuilds its model only if asked: most callers want the numbers, and no framework started."""

        saved: tuple[Any, ...] | None = None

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
