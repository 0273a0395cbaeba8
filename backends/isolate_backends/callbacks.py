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
        """Reports as late as it can, since the module's own hook may log after ours, but before a checkpoint."""

        due: dict[str, int] | None = None
        reported: dict[str, Any] | None = None

        def note(self, trainer: Any, *_: Any) -> None:
            if not trainer.sanity_checking:
                self.due = {"epoch": trainer.current_epoch, "step": trainer.global_step}
            if trainer.state.fn != "fit":
                self.send(trainer)

        def send(self, trainer: Any, *_: Any) -> None:
            if self.due:
                logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
                metrics, self.due = self.due | logged, None
                if metrics != self.reported:  # a validation may end the epoch, and each may save a checkpoint
                    report(**metrics)
                self.reported = metrics

        on_train_epoch_end = on_validation_end = on_test_end = note
        on_save_checkpoint = on_train_epoch_start = on_train_batch_start = on_train_end = on_exception = send

    return IsolateCallback()


def transformers() -> Any:
    """Return a callback for `Trainer(callbacks=[...])`. It reports `step` and all that the trainer logs."""
    from transformers import TrainerCallback

    class IsolateCallback(TrainerCallback):  # type: ignore[misc]
        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
            report(**{"step": state.global_step, **(logs or {})})

    return IsolateCallback()
