"""What a module works out from its process stays the trial's."""

import json
import os

import isolate
from runner import tell

import other
import where

vars(where.settings).update(json.loads('{"steps": 5}'))
where.table.update(json.loads('{"lr": 2}'))
where.FORCED = "mine"


def trial():
    own = [os.getpid() == where.PID, where.ROLE, where.settings.rank, where.table["rank"], *other.rank()]
    return [*own, where.settings.steps, where.table["lr"], where.FORCED]


tell(isolate.launch(trial, ranks=2, devices="cpu"))
