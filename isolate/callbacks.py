"""Callbacks that pass a training library's metrics to `isolate.report`. docs/recipes.md shows each in use."""

from isolate_backends.callbacks import keras, lightning, transformers

__all__ = ["keras", "lightning", "transformers"]
