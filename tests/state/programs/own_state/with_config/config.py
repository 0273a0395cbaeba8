import dataclasses
import threading
import types

EPOCHS, PATH, LAYERS = 1, None, [8]
cfg = types.SimpleNamespace(depth=1, optim={"lr": 1})


class CFG:
    folds = 1


@dataclasses.dataclass
class Guarded:
    size: int = 1
    lock: object = dataclasses.field(default_factory=threading.Lock)


guarded = Guarded()


def load(**values):
    globals().update(values)
