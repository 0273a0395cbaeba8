"""Every call that a row of the library table claims to carry is made here, and looked for in a trial."""

import fnmatch

import pytest

from isolate._backend import known_backends, known_libraries

# By imports: each call, and an expression that it changes. A seed must make the expression repeat instead.
CALLS = {
    "csv, decimal, locale, logging, multiprocessing, sys, warnings": {
        "logging.disable(10)": "logging.root.manager.disable",
        "warnings.simplefilter('error', BytesWarning)": "('error', None, BytesWarning, None, 0) in warnings.filters",
        "sys.setrecursionlimit(1234)": "sys.getrecursionlimit()",
        "decimal.setcontext(decimal.Context(prec=3))": "decimal.getcontext().prec",
        "csv.register_dialect('mine', delimiter='|')": "'mine' in csv.list_dialects()",
        "locale.setlocale(locale.LC_NUMERIC, 'C.UTF-8')": "locale.setlocale(locale.LC_NUMERIC)",
        "multiprocessing.set_start_method('spawn', force=True)": "multiprocessing.get_start_method()",
    },
    "matplotlib.pyplot, numpy, optuna, pandas, seaborn, sklearn, tqdm, xgboost": {
        "numpy.seterr(over='raise')": "numpy.geterr()['over']",
        "numpy.errstate(divide='ignore').__enter__()": "numpy.geterr()['divide']",
        "numpy.set_printoptions(precision=2)": "numpy.get_printoptions()['precision']",
        "pandas.set_option('display.max_rows', 7)": "pandas.get_option('display.max_rows')",
        "keep(pandas.option_context('display.width', 9))": "pandas.get_option('display.width')",
        "pandas.options.display.precision = 2": "pandas.get_option('display.precision')",
        "sklearn.set_config(assume_finite=True)": "sklearn.get_config()['assume_finite']",
        "keep(sklearn.config_context(working_memory=5))": "sklearn.get_config()['working_memory']",
        "xgboost.set_config(verbosity=0)": "xgboost.get_config()['verbosity']",
        "keep(xgboost.config_context(use_rmm=True))": "xgboost.get_config()['use_rmm']",
        "matplotlib.use('svg')": "dict.get(matplotlib.rcParams, 'backend') == 'svg'",
        "matplotlib.rcParams.update({'lines.linewidth': 9})": "matplotlib.rcParams['lines.linewidth']",
        "keep(matplotlib.rc_context({'font.size': 3}))": "matplotlib.rcParams['font.size']",
        "seaborn.set_style('darkgrid')": "matplotlib.rcParams['axes.grid']",
        "seaborn.set_color_codes()": "matplotlib.colors.to_hex('b')",
        "tqdm.tqdm.pandas()": "hasattr(pandas.Series, 'progress_apply')",
        "optuna.logging.set_verbosity(40)": "optuna.logging.get_verbosity()",
    },
    "absl.flags, gymnasium, omegaconf": {
        "absl.flags.FLAGS(['train'])": "absl.flags.FLAGS.is_parsed()",
        "gymnasium.register('Mine-v0', 'mine:Env')": "'Mine-v0' in gymnasium.registry",
        "omegaconf.OmegaConf.register_new_resolver('mine', abs)": "omegaconf.OmegaConf.has_resolver('mine')",
    },
    "torch": {
        "torch.set_default_dtype(torch.float64)": "torch.get_default_dtype()",
        "torch.set_grad_enabled(False)": "torch.is_grad_enabled()",
        "torch.use_deterministic_algorithms(True)": "torch.are_deterministic_algorithms_enabled()",
        "torch.set_float32_matmul_precision('high')": "torch.get_float32_matmul_precision()",
        "torch.set_printoptions(precision=1)": "str(torch.tensor(0.123))",
        "torch.autograd.set_detect_anomaly(True)": "torch.is_anomaly_enabled()",
        "torch.serialization.add_safe_globals([Mine])": "Mine in torch.serialization.get_safe_globals()",
        **{
            f"torch.backends.cuda.enable_{kernel}_sdp(False)": f"torch.backends.cuda.{kernel}_sdp_enabled()"
            for kernel in ("flash", "math", "mem_efficient", "cudnn")
        },
        "torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)": (
            "torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()"
        ),
        "torch.backends.cuda.preferred_blas_library('cublaslt')": (
            "torch.backends.cuda.preferred_blas_library().name"
        ),
        "torch.multiprocessing.set_sharing_strategy('file_system')": "torch.multiprocessing.get_sharing_strategy()",
        "torch.set_autocast_enabled('cpu', True)": "torch.is_autocast_enabled('cpu')",
        "torch.set_autocast_dtype('cpu', torch.float16)": "torch.get_autocast_dtype('cpu')",
        "torch.set_autocast_cache_enabled(False)": "torch.is_autocast_cache_enabled()",
        "keep(torch.inference_mode())": "torch.is_inference_mode_enabled()",
    },
    "jax": {
        "jax.config.update('jax_enable_x64', True)": "jax.config.jax_enable_x64",
        "jax.tree_util.register_static(Mine)": "len(jax.tree.leaves(Mine()))",
    },
    "keras, tensorflow": {
        "keras.config.set_floatx('float64')": "keras.config.floatx()",
        "tensorflow.keras.backend.set_floatx('float16')": "keras.config.floatx()",
        "keras.config.set_epsilon(0.5)": "keras.config.epsilon()",
        "keras.config.set_image_data_format('channels_first')": "keras.config.image_data_format()",
        "keras.config.set_dtype_policy('mixed_bfloat16')": "keras.config.dtype_policy().name",
        "tensorflow.keras.mixed_precision.set_global_policy('mixed_float16')": "keras.config.dtype_policy().name",
        "keras.saving.register_keras_serializable('a')(Mine)": "'a>Mine' in keras.saving.get_custom_objects()",
        "tensorflow.keras.utils.register_keras_serializable('b')(Mine)": (
            "'b>Mine' in keras.saving.get_custom_objects()"
        ),
        "keras.config.disable_interactive_logging()": "keras.config.is_interactive_logging_enabled()",
        "tensorflow.config.experimental.enable_op_determinism()": (
            "sys.modules['tensorflow.python.framework.config'].is_op_determinism_enabled()"
        ),
        "tensorflow.config.experimental.enable_tensor_float_32_execution(False)": (
            "tensorflow.config.experimental.tensor_float_32_execution_enabled()"
        ),
        "tensorflow.compat.v1.logging.set_verbosity(40)": "tensorflow.get_logger().level",
        "tensorflow.config.set_soft_device_placement(False)": "tensorflow.config.get_soft_device_placement()",
        "tensorflow.config.optimizer.set_jit('autoclustering')": "tensorflow.config.optimizer.get_jit()",
    },
    "transformers": {
        "transformers.logging.set_verbosity_error()": "transformers.logging.get_verbosity()",
        "transformers.logging.disable_progress_bar()": "transformers.logging.is_progress_bar_enabled()",
        "transformers.AutoConfig.register('mine', Mine)": "'mine' in transformers.CONFIG_MAPPING",
    },
    "mlflow": {
        "mlflow.set_tracking_uri('sqlite:///runs.db')": "mlflow.get_tracking_uri()",
        "mlflow.set_registry_uri('sqlite:///models.db')": "mlflow.get_registry_uri()",
        "mlflow.set_experiment('sweep')": "mlflow.tracking.fluent._get_experiment_id()",
        "mlflow.set_tag('a', 'b')": "bool(mlflow.active_run())",
    },
}
SEEDS = {
    "numpy.random, random": {
        "random.seed(0)": "random.random()",
        "random.setstate(random.Random(1).getstate())": "random.random()",
        "numpy.random.seed(0)": "numpy.random.rand()",
        "numpy.random.set_state(numpy.random.RandomState(1).get_state())": "numpy.random.rand()",
    },
    "accelerate.utils, lightning, torch, transformers": {
        "torch.manual_seed(0)": "torch.rand(1).item()",
        "torch.set_rng_state(torch.Generator().manual_seed(1).get_state())": "torch.rand(1).item()",
        "lightning.seed_everything(2)": "torch.rand(1).item()",
        "transformers.set_seed(3)": "torch.rand(1).item()",
        "accelerate.utils.set_seed(4)": "torch.rand(1).item()",
    },
    "keras, tensorflow": {
        "tensorflow.random.set_seed(0)": "float(tensorflow.random.uniform(()))",
        "keras.utils.set_random_seed(1)": "float(keras.random.uniform(()))",
    },
}
# Those that need a GPU, a decorator or a command line have a test of their own, below.
ELSEWHERE = (
    "torch.cuda.set_device",
    "tensorflow.config.set_visible_devices",
    "tensorflow.config.experimental.set_memory_growth",
    "hydra.main",
    "jax.config.parse_flags_with_absl",
)


def test_every_pattern_has_a_call_here():
    calls = [call for table in (CALLS, SEEDS) for group in table.values() for call in group]
    names = [*ELSEWHERE, *(call.removeprefix("keep(").partition("(")[0].partition(" ")[0] for call in calls)]
    patterns = [
        pattern for row in (*known_backends().values(), *known_libraries()) for pattern in row.carries
    ]
    assert [pattern for pattern in patterns if not fnmatch.filter(names, pattern)] == []


@pytest.mark.frameworks
@pytest.mark.slow
@pytest.mark.parametrize("imports", CALLS)
def test_each_call_reaches_a_trial(program, imports):
    lines = [
        f"import contextlib, {imports}",
        "keep = (blocks := contextlib.ExitStack()).enter_context",
        "class Mine: model_type, get_config = 'mine', None",
        f"def look(_): return [repr(each) for each in ({', '.join(CALLS[imports].values())},)]",
        "before = look(0)",
        *CALLS[imports],
        "tell([before, look(0), run(look, [0])[0]])",
    ]
    [[before, here, there]], said = program("libraries/blank").extend(lines).run()
    assert [call for call, old, new in zip(CALLS[imports], before, here, strict=True) if old == new] == []
    assert dict(zip(CALLS[imports], there, strict=True)) == dict(zip(CALLS[imports], here, strict=True))
    assert not said


@pytest.mark.frameworks
@pytest.mark.slow
@pytest.mark.parametrize("imports", SEEDS)
def test_each_seed_repeats_a_sweep(program, imports):
    lines = [f"import {imports}"]
    for call, draw in SEEDS[imports].items():
        lines += [f"draw = lambda _: {draw}", call, "first = run(draw, [0])", call]
        lines += ["tell([first == run(draw, [0]), first == run(draw, [0])])"]
    assert program("libraries/blank").extend(lines).run() == ([[True, False]] * len(SEEDS[imports]), [])


@pytest.mark.frameworks
@pytest.mark.slow
def test_hydras_config_and_jaxs_flags_reach_a_trial(program):
    program("libraries/hydra_and_jax_flags").same([["mine", True]])


@pytest.mark.frameworks
@pytest.mark.slow
def test_pytorchs_chosen_gpu_is_the_sweeps_and_another_number_gets_a_hint(script, machine):
    box = machine([8192, 8192])
    code = """
        import torch
        torch.cuda.set_device(1)
        where = lambda _: torch.empty(4, device="cuda").numel() and isolate.current().gpus[0]
        tell([sorted(set(isolate.map(where, range(4), **options))) for options in ({}, {"devices": [0]})])
        tell(str(isolate.map(lambda _: torch.empty(4, device="cuda:1"), [0], on_error="keep")[0]))
    """
    chosen, error = script(code, on=box).finish()
    assert chosen == [[box.uuids[1]], [box.uuids[0]]]
    assert "isolate.device()" in error


@pytest.mark.frameworks
@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("tf.config.set_visible_devices([], 'GPU')", [0, None, False]),
        ("tf.config.set_visible_devices(gpus[1], 'GPU')", [1, 1, False]),
        ("[tf.config.experimental.set_memory_growth(gpu, True) for gpu in gpus]", [1, None, True]),
    ],
    ids=["hidden", "chosen", "growth"],
)
def test_tensorflows_choice_of_gpus_and_its_growth(script, machine, call, expected):
    box = machine([8192, 8192])
    code = f"""
        import tensorflow as tf
        gpus = tf.config.list_physical_devices("GPU")
        {call}
        def trial(_):
            mine = tf.config.get_visible_devices("GPU")
            return len(mine), isolate.current().gpus[0], any(map(tf.config.experimental.get_memory_growth, mine))
        tell(isolate.map(trial, [0, 1]))
    """
    count, card, grows = expected
    for seen in script(code, on=box).finish()[0]:
        assert seen[0] == count and (card is None or seen[1] == box.uuids[card]) and seen[2] >= grows
