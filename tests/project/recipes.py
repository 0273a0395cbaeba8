"""Running a recipe as docs/recipes.md has it, with one trial killed in its third epoch."""

import re
import textwrap

from support import ROOT

PAGE = (ROOT / "docs" / "recipes.md").read_text()
EPOCHS = [[0, 1], [1, 1], [2, 2], [3, 2], [4, 2], [5, 2]]  # and the attempt that reported each
_OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
_KILLING = """
import functools

def kill_in_third_epoch():
    worker, epochs = isolate._context.worker, set()
    send = worker.report

    def report(metrics):
        epochs.update([metrics["epoch"]] if "epoch" in metrics else [])
        if len(epochs) == 3 and (isolate.current().index, isolate.current().attempt) == (1, 1):
            os.kill(os.getpid(), 9)
        send(metrics)

    worker.report = report

def epochs(trial, metric):
    return [[report["epoch"], report["attempt"]] for report in trial.reports if metric in report]

isolate.map = functools.partial(isolate.map, initializer=kill_in_third_epoch)
isolate.optimize = functools.partial(isolate.optimize, initializer=kill_in_third_epoch)
"""


def block(heading, language="python"):
    return re.search(f"\n## {heading}\n.*?```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def run(script, heading, checks):
    """Return what `checks` tell, which run after the recipe. isolate must have had nothing to warn of."""
    running = script(_KILLING + block(heading) + textwrap.dedent(checks), env=_OFFLINE)
    told = running.finish()
    assert "IsolateWarning" not in running.stderr and "Trial 1 died of SIGKILL" in running.stderr
    return told
