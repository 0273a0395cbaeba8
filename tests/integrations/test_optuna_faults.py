"""Studies under load, crashes, interrupts and kills, on each kind of storage."""

import os
import signal
import time

import optuna
import pytest
from optuna.storages import JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend

import isolate
from isolate._system import owner
from support import wait_for

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
STORAGES = ["memory", "sqlite", "journal"]
OPEN_STUDY = """
        import optuna, signal
        kind = os.environ["STORAGE"]
        storage = {"memory": None, "sqlite": "sqlite:///study.db"}.get(kind)
        if kind == "journal":
            storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.log"))
        study = optuna.create_study(study_name="s", storage=storage, load_if_exists=True)
"""


def open_study(kind, folder, **settings):
    storage = {"memory": None, "sqlite": f"sqlite:///{folder}/study.db"}.get(kind)
    if kind == "journal":
        storage = JournalStorage(JournalFileBackend(f"{folder}/study.log"))
    return optuna.create_study(study_name="s", storage=storage, load_if_exists=True, **settings)


def states(study):
    return [trial.state.name for trial in study.trials]


@pytest.mark.parametrize("kind", STORAGES)
@pytest.mark.slow("sqlite")
def test_many_quick_trials_on_many_slots_each_get_their_own_draw(kind, tmp_path):
    study = open_study(kind, tmp_path, sampler=optuna.samplers.RandomSampler(seed=0))
    isolate.optimize(study, lambda trial: trial.suggest_float("x", 0, 1), 200, devices="cpu", n_jobs=16)
    assert states(study) == ["COMPLETE"] * 200
    assert len({trial.value for trial in study.trials}) == 200
    assert all(trial.value == trial.params["x"] for trial in study.trials)


@pytest.mark.parametrize("kind", STORAGES)
@pytest.mark.parametrize("reported", [False, True])
def test_a_grid_with_a_crash_runs_each_point_once(kind, reported, tmp_path):
    def objective(trial):
        point = [trial.suggest_int(name, 0, 1) for name in "abc"]
        if point == [1, 0, 1] and isolate.current().attempt == 1:
            for step in range(3 * reported):
                trial.report(-1, step)
            os.kill(os.getpid(), signal.SIGKILL)
        trial.report(7, 0)
        return int("".join(map(str, point)), 2)

    study = open_study(kind, tmp_path, sampler=optuna.samplers.GridSampler({name: [0, 1] for name in "abc"}))
    isolate.optimize(study, objective, devices="cpu", n_jobs=4, retries=1)
    complete = [trial for trial in study.trials if trial.state.name == "COMPLETE"]
    assert sorted(trial.value for trial in complete) == list(range(8))
    assert all(trial.intermediate_values == {0: 7} for trial in complete)
    assert len(study.trials) == 8 + reported
    if reported:
        (retry,) = [trial for trial in complete if trial.value == 5]
        failed = study.trials[retry.system_attrs["failed_trial"]]
        assert (failed.state.name, failed.params) == ("FAIL", retry.params)
        assert f"runs again as trial {retry.number}" in failed.user_attrs["fail_reason"]


@pytest.mark.filterwarnings("ignore:Fixed parameter")
@pytest.mark.parametrize("kind", STORAGES)
def test_a_retry_keeps_its_draws_and_drops_the_pruners_memory(kind, tmp_path):
    def objective(trial):
        attempt = isolate.current().attempt
        trial.set_user_attr(f"drew {attempt}", [trial.suggest_float("x", 0, 1), trial.suggest_int("n", 0, 3)])
        trial.report(attempt, 1)
        trial.should_prune()
        if attempt < 3:
            raise OSError("flaky")
        return 0

    study = open_study(kind, tmp_path, pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1))
    study.enqueue_trial({"n": 99}, user_attrs={"note": "out of range"})
    isolate.optimize(study, objective, 1, devices="cpu", retries=2)
    first, _, last = study.trials
    assert states(study) == ["FAIL", "FAIL", "COMPLETE"]
    assert last.user_attrs == {"note": "out of range", "drew 3": first.user_attrs["drew 1"]}
    assert last.system_attrs["completed_rung_0"] == 3
    assert optuna.storages.RetryFailedTrialCallback.retry_history(last) == [0, 1]


@pytest.mark.parametrize("kind", STORAGES)
def test_a_killed_worker_and_ctrl_c_leave_nothing_running(kind, script, tmp_path):
    running = script(
        OPEN_STUDY
        + """
        def objective(trial):
            trial.suggest_float("x", 0, 1)
            if trial.number == 0:
                return 0
            if trial.number == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            Path(f"running.{trial.number}").touch()
            time.sleep(600)
        try:
            isolate.optimize(study, objective, devices="cpu", n_jobs=2)
        except KeyboardInterrupt:
            tell([[t.state.name, t.user_attrs.get("fail_reason")] for t in study.trials])
        """,
        env={"STORAGE": kind},
    )
    wait_for(lambda: len(list(tmp_path.glob("running.*"))) == 2)
    running.process.send_signal(signal.SIGINT)
    stopped = ["FAIL", "TrialCancelled('was stopped, because the study ended with KeyboardInterrupt')"]
    assert running.finish() == [
        [["COMPLETE", None], ["FAIL", "TrialCrashed('died of SIGKILL')"], stopped, stopped]
    ]


def test_ctrl_c_in_the_middle_of_asking_strands_no_trial():
    class Interrupted(optuna.samplers.RandomSampler):
        def before_trial(self, study, trial):
            signal.raise_signal(signal.SIGINT)

    study = optuna.create_study(sampler=Interrupted())
    with pytest.raises(KeyboardInterrupt):
        isolate.optimize(study, lambda trial: 0, 3, devices="cpu")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert states(study) == ["FAIL"]


@pytest.mark.parametrize("kind", ["sqlite", "journal"])
def test_a_killed_callers_trials_fail_and_a_live_ones_are_left_alone(kind, script, tmp_path):
    code = """
        def objective(trial):
            Path(f"running.{trial.number}").touch()
            wait_for(Path("go").exists)
            return 0
        isolate.optimize(study, objective, 1, devices="cpu")
    """
    study = open_study(kind, tmp_path)
    study.ask()  # someone else's, with no mark of ours
    killed = script(OPEN_STUDY + code, env={"STORAGE": kind})
    wait_for((tmp_path / "running.1").exists)
    alive = script(OPEN_STUDY + code, env={"STORAGE": kind})
    wait_for((tmp_path / "running.2").exists)
    killed.process.kill()
    killed.finish(-signal.SIGKILL)

    isolate.optimize(study, lambda trial: 0, 1, devices="cpu")
    assert states(study) == ["RUNNING", "FAIL", "RUNNING", "COMPLETE"]
    assert f"process {killed.pid}" in study.trials[1].user_attrs["fail_reason"]
    (tmp_path / "go").touch()
    alive.finish()
    assert states(study)[2] == "COMPLETE"


def test_an_owner_is_dead_only_on_evidence():
    me, now = owner.this_process(), time.time()
    earlier = me | {"started": "0"}  # another process that had our pid
    assert not owner.is_dead(me, now)
    assert owner.is_dead(earlier, now)
    for elsewhere in ("host", "namespace", "boot"):
        assert not owner.is_dead(earlier | {elsewhere: "other"}, now)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_heartbeats_are_recorded_and_stale_trials_are_retried(tmp_path):
    class Counting(RDBStorage):
        def record_heartbeat(self, trial_id):
            super().record_heartbeat(trial_id)
            with (tmp_path / f"beats.{trial_id}").open("a") as file:
                file.write(".")

    def objective(trial):
        beats = tmp_path / f"beats.{trial._trial_id}"
        while not beats.exists() or len(beats.read_text()) < 2:
            time.sleep(0.01)
        return trial.suggest_float("x", 0, 1)

    retry = optuna.storages.RetryFailedTrialCallback()
    storage = Counting(
        f"sqlite:///{tmp_path}/study.db", heartbeat_interval=1, grace_period=1, failed_trial_callback=retry
    )
    study = optuna.create_study(storage=storage)
    with pytest.warns(UserWarning, match="Heartbeat"):
        stale, orphan = study.ask(), study.ask()
    drawn = {stale.suggest_float("x", 0, 1), orphan.suggest_float("x", 0, 1)}
    gone = owner.this_process() | {"started": "0", "trial": orphan.number}
    storage.set_trial_system_attr(orphan._trial_id, "isolate:owner", gone)
    storage.record_heartbeat(stale._trial_id)
    wait_for(lambda: storage._get_stale_trial_ids(study._study_id))
    isolate.optimize(study, objective, 2, devices="cpu", n_jobs=1)
    assert states(study) == ["FAIL", "FAIL", "COMPLETE", "COMPLETE"]
    assert {trial.value for trial in study.trials[2:]} == drawn


def test_four_gpus_are_all_still_in_use_after_every_kind_of_failure(script, machine):
    gpus = machine([8192] * 4)
    (told,) = script(
        """
        import ctypes, optuna, resource, signal
        def objective(trial):
            cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
            assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
            x = trial.suggest_float("x", 0, 1)
            trial.set_user_attr("place", [os.getpid(), *isolate.current().gpus])
            if trial.number in (5, 6, 7, 50):
                time.sleep(600)
            if trial.number % 10 == 2:
                raise ValueError("diverged")
            if trial.number % 10 == 3:
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.abort()
            while trial.number >= 96 and len(list(Path().glob("last.*"))) < 4:
                Path(f"last.{trial.number}").touch()
                print("waiting for the other three")
                time.sleep(0.1)
            return x
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
        isolate.optimize(study, objective, 100, catch=ValueError, stall_timeout=3, output="quiet")
        tell([[t.state.name, t.user_attrs.get("fail_reason", ""), *t.user_attrs["place"]] for t in study.trials])
        """,
        on=gpus,
    ).finish()
    expected = [
        "TrialTimeout" if n in (5, 6, 7, 50) else {2: "ValueError", 3: "TrialCrashed"}.get(n % 10, "")
        for n in range(100)
    ]
    assert [reason.partition("(")[0] for _, reason, _, _ in told] == expected
    assert [state for state, *_ in told] == ["FAIL" if reason else "COMPLETE" for reason in expected]
    assert len({uuid for *_, uuid in told[96:]}) == 4  # these four ran at the same time
    last = {pid for _, _, pid, _ in told[96:]}
    assert sorted(context.card for context in gpus.ledger() if context.pid in last) == [0, 1, 2, 3]
    assert not any(context.alive for context in gpus.ledger())


@pytest.mark.frameworks
def test_running_out_of_gpu_memory_fails_one_trial_only(script, machine):
    (told,) = script(
        """
        import optuna
        def objective(trial):
            import torch
            torch.empty(GIB * (3 if trial.number == 0 else 1), dtype=torch.uint8, device=isolate.device())
            return torch.tensor(0.5).to(isolate.device())
        study = optuna.create_study()
        isolate.optimize(study, objective, 2, memory="2GB")
        tell([[t.value, t.user_attrs.get("fail_reason", "").partition("(")[0]] for t in study.trials])
        """,
        on=machine([8192]),
    ).finish()
    assert told == [[None, "TrialOutOfMemory"], [0.5, ""]]
