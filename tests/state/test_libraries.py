"""The table of libraries: real ones, each program as a loop and as a sweep."""

import pytest

pytestmark = pytest.mark.frameworks


def test_pytorchs_settings_seeds_and_shared_tensors(program):
    expected = [[["meta", "torch.float64", False, True, True]] * 2, [1, 2]]
    program("libraries/pytorch_settings").same(expected, ["map", "pool", "joblib"])


def test_a_write_to_a_shared_tensor_that_arrives_as_a_copy_is_refused(program):
    program("libraries/copied_tensor").refused("out.mul_", "`out`")


@pytest.mark.slow
def test_a_default_device_and_training_arguments_follow_the_trials_gpu(program, machine):
    assert program("libraries/default_device").run(on=machine([8192, 8192])) == ([[16, [["cuda:0", 8]]]], [])


@pytest.mark.slow
def test_the_scientific_stack_is_preloaded_with_its_settings(program):
    expected = ["DataFrame", 2, 7, 9, "FloatingPointError", "ConvergenceWarning"]
    program("libraries/scientific_stack").same([expected] * 5, ["map", "joblib"])


@pytest.mark.slow
def test_keras_objects_keep_their_registrations_and_attributes(program):
    program("libraries/keras_objects").same([[16, 3, 16, 0.5], 4])


@pytest.mark.slow
def test_the_scripts_pytree_classes_are_registered_as_in_the_caller(program):
    program("libraries/pytree_classes").same([[6, 5, "b", [".w", ".b"], "warn"]])


def test_flags_environments_and_resolvers(program):
    program("libraries/flags_and_resolvers").same([[5, 7, 9, 8]] * 2, ["map", "reusing pool"])


@pytest.mark.slow
def test_mlflow_logs_to_the_callers_run_and_leaves_it_open(program):
    program("libraries/mlflow_run").same([[True, True], {"loss1": 1, "loss2": 2}, "RUNNING"])


def test_an_open_wandb_run_is_named(program):
    program("libraries/wandb_run").said("wandb.init", "wandb")


@pytest.mark.slow
def test_lightning_and_transformers_are_preloaded_and_ordinary_scripts_hear_nothing(program):
    assert program("libraries/ordinary_trainers").run() == ([[[2, 2, True]]], [])


def test_a_backend_adds_a_row(program):
    program("libraries/backend_row").same(["fast"])
