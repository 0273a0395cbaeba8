"""Callbacks that pass a training library's metrics to `isolate.report`. Each imports its library when called."""

from __future__ import annotations

import sys
from typing import Any

from isolate import report


def keras() -> Any:
    """Return a callback for `model.fit(callbacks=[...])`. It reports `epoch` and the logs after each epoch."""
    from keras.callbacks import Callback

    class IsolateCallback(Callback):  # type: ignore[misc]
        def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
            report(**{"epoch": epoch, **(logs or {})})

    return IsolateCallback()


def lightning() -> Any:
    """Return a callback for `Trainer(callbacks=[...])`. It reports `epoch`, `step` and what was logged.

    That is after each epoch, and after each validation within or outside one.
    """
    # The two packages have the same code, but each refuses the other's callbacks.
    bases = [
        sys.modules[name].Callback
        for name in ("lightning.pytorch", "pytorch_lightning")
        if name in sys.modules
    ]
    if not bases:
        from lightning.pytorch import Callback

        bases = [Callback]

    class IsolateCallback(*bases):  # type: ignore[misc]
        def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
            self._report(trainer)

        def on_validation_end(self, trainer: Any, module: Any) -> None:
            ends_epoch = trainer.state.fn == "fit" and trainer.is_last_batch
            if not trainer.sanity_checking and not ends_epoch:
                self._report(trainer)

        def on_test_end(self, trainer: Any, module: Any) -> None:
            self._report(trainer)

        def _report(self, trainer: Any) -> None:
            report(
                **{"epoch": trainer.current_epoch, "step": trainer.global_step, **trainer.callback_metrics}
            )

    return IsolateCallback()


def transformers() -> Any:
    """Return a callback for `Trainer(callbacks=[...])`. It reports `step` and all that the trainer logs."""
    from transformers import TrainerCallback

    class IsolateCallback(TrainerCallback):  # type: ignore[misc]
        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
            report(**{"step": state.global_step, **(logs or {})})

    return IsolateCallback()
