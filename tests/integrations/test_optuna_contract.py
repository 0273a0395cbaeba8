"""What isolate relies on in Optuna beyond its public API. A failure here names what a release changed."""

import ast
import importlib
import inspect
from pathlib import Path

import optuna
import pytest

import isolate
from isolate._integrations.optuna import internals, proxy


def test_the_loop_flags_are_what_stop_uses():
    study = optuna.create_study()
    internals.check(study)
    with internals.optimizing(study):
        assert not internals.is_stopped(study)
        study.stop()
        assert internals.is_stopped(study)
        with pytest.raises(RuntimeError, match="Nested"):
            study.optimize(lambda trial: 0, 1)


def test_a_grid_is_taken_once_its_last_point_runs():
    study = optuna.create_study(sampler=optuna.samplers.GridSampler({"x": [1, 2]}))
    internals.check(study)
    study.tell(study.ask(), 0)
    assert not internals.grid_is_taken(study)
    study.ask()
    assert internals.grid_is_taken(study)


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_successor_has_the_point_and_none_of_the_results(tmp_path):
    study = optuna.create_study(pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1))
    trial = study.ask()
    trial.suggest_float("x", 0, 1)
    assert not internals.has_results(study, trial)
    if hasattr(trial, "set_constraint"):
        trial.set_constraint("size", 1)
        assert internals.has_results(study, trial)
    trial.report(1, 1)
    trial.should_prune()
    store = optuna.artifacts.FileSystemArtifactStore(tmp_path)
    optuna.artifacts.upload_artifact(artifact_store=store, file_path=__file__, study_or_trial=trial)
    assert internals.has_results(study, trial)
    new = internals.stored(study, internals.successor(study, trial, {}))
    assert (new.number, new.state.name, new.params) == (1, "RUNNING", trial.params)
    assert (new.intermediate_values, new.system_attrs) == ({}, {"failed_trial": 0, "retry_history": [0]})


@pytest.mark.parametrize(("ours", "theirs"), [(proxy.Trial, optuna.Trial), (proxy.Study, optuna.Study)])
def test_no_member_runs_optunas_code_on_a_stand_in(ours, theirs):
    members = {name for name, _ in inspect.getmembers(theirs) if not name.startswith("_")}
    assert len(members) > 10
    assert members <= vars(ours).keys()


@pytest.mark.parametrize(("module", "name"), internals.MODULE_NAMES)
def test_a_version_that_lacks_a_name_gets_a_clear_error(module, name, monkeypatch):
    study = optuna.create_study()
    monkeypatch.delattr(importlib.import_module(module), name)
    del study._stop_flag
    text = f"cannot drive Optuna {optuna.__version__}, which has no Study._stop_flag, {module}.{name}"
    with pytest.raises(isolate.IsolateError, match=text):
        isolate.optimize(study, lambda trial: 0, 1)
    assert study.trials == []


def test_private_names_are_used_in_one_module():
    def reaches_in(path):
        return any(
            node.attr.startswith("_")
            and not node.attr.startswith("__")
            and ast.unparse(node.value) not in own
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Attribute)
        )

    own = ("self", "sys")
    assert [p.name for p in Path(internals.__file__).parent.glob("*.py") if reaches_in(p)] == ["internals.py"]
