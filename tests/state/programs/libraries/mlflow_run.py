"""MLflow logs to the caller's run, and leaves it open."""

import tempfile

from runner import run, tell

import mlflow

mlflow.set_tracking_uri(f"sqlite:///{tempfile.mkdtemp(dir='.')}/runs.db")
mlflow.set_experiment("sweep")


def trial(n):
    mlflow.log_metric(f"loss{n}", n)
    with mlflow.start_run(nested=True) as child:
        return child.data.tags["mlflow.parentRunId"] == parent


with mlflow.start_run() as opened:
    parent = opened.info.run_id
    nested, stored = run(trial, [1, 2]), mlflow.get_run(parent)
tell([nested, stored.data.metrics, stored.info.status])
