"""The table of libraries: real ones, each program as a loop and as a sweep."""

import pytest

pytestmark = pytest.mark.frameworks


# The collector lists only what was made since the template froze its objects.
IS_FROZEN = """
        import gc
        def is_frozen(*modules):
            return not {id(obj) for obj in gc.get_objects()} & set(map(id, modules))
"""


def test_pytorchs_settings_seeds_and_shared_tensors(program):
    code = """
        import torch
        out = torch.zeros(2).share_memory_()
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("meta")
        torch.backends.cudnn.benchmark = True
        torch.use_deterministic_algorithms(True, warn_only=True)
        def trial(n):
            out[n] = n + 1
            made = torch.nn.Linear(1, 1)(torch.ones(1))
            settings = [torch.backends.cudnn.benchmark, torch.is_deterministic_algorithms_warn_only_enabled()]
            return [made.device.type, str(made.dtype), made.requires_grad, *settings]
        with torch.no_grad():
            tell([run(trial, [0, 1]), out.tolist()])
        torch.set_default_device(None)
        if os.environ["WAYS"] != "loop":
            os.environ["WAYS"], draws = "map", []
            for _ in range(2):
                torch.manual_seed(0)
                draws.append(run(lambda _: torch.rand(1).item(), [0, 0]))
            assert draws[0] == draws[1] and len(set(draws[0])) == 2
    """
    program.same(
        code, [[["meta", "torch.float64", False, True, True]] * 2, [1, 2]], ["map", "pool", "joblib"]
    )


def test_a_write_to_a_shared_tensor_that_arrives_as_a_copy_is_refused(program):
    code = """
        import torch
        torch.multiprocessing.set_sharing_strategy("file_system")  # the only one on Windows and macOS
        out = torch.ones(2).share_memory_()
        assert run(lambda _: out.sum().item(), [0]) == [2]
        run(lambda n: out.mul_(n).sum().item(), [2])
        tell(out.tolist())
    """
    program.refused(code, "out.mul_", "`out`")


@pytest.mark.slow
def test_a_default_device_and_training_arguments_follow_the_trials_gpu(program, machine):
    code = """
        import torch
        from transformers import TrainingArguments
        arguments = TrainingArguments("out", per_device_train_batch_size=8, report_to="none")
        torch.set_default_device("cuda:1")
        trial = lambda _: [str(torch.empty(1).device), arguments.train_batch_size]
        tell([arguments.train_batch_size, run(trial, [0], devices="auto")])
    """
    assert program.run(code, ["map"], on=machine([8192, 8192])) == ([[16, [["cuda:0", 8]]]], [])


@pytest.mark.slow
def test_the_scientific_stack_is_preloaded_with_its_settings(program):
    code = """
        import matplotlib, numpy, pandas, pyarrow, sklearn, warnings
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler
        sklearn.set_config(transform_output="pandas")
        pandas.options.display.max_rows = 7
        matplotlib.rcParams["lines.linewidth"] = 9
        numpy.seterr(over="raise")
        warnings.filterwarnings("error", category=ConvergenceWarning)
        LIMIT, table = 1, pandas.DataFrame({"a": [1.0, 2, 30]})
        def fails(action):
            try: action()
            except (ConvergenceWarning, FloatingPointError) as error: return type(error).__name__
        def trial(query):
            assert isolate.current().index is None or is_frozen(sklearn, pandas, pyarrow)
            return [
                type(StandardScaler().fit_transform(table)).__name__, len(table.query(query)),
                pandas.get_option("display.max_rows"), matplotlib.rcParams["lines.linewidth"],
                fails(lambda: numpy.exp(1000.0)), fails(lambda: LogisticRegression(max_iter=1).fit(table, [0, 1, 0])),
            ]
        tell(run(trial, ["a > @LIMIT"] * 5))
    """
    expected = ["DataFrame", 2, 7, 9, "FloatingPointError", "ConvergenceWarning"]
    program.same(IS_FROZEN + code, [expected] * 5, ["map", "joblib"])


@pytest.mark.slow
def test_keras_objects_keep_their_registrations_and_attributes(program):
    code = """
        import keras, numpy
        keras.utils.set_random_seed(0)
        keras.config.set_epsilon(0.5)
        @keras.saving.register_keras_serializable("mine")
        class Double(keras.layers.Layer):
            def call(self, x): return x * 2
        class Scaled(keras.Model):
            def __init__(self, **options):
                super().__init__(**options)
                self.temperature, self.shifts = 1.0, [0.0]
            def call(self, x): return x / self.temperature + self.shifts[0]
        x, teacher, layer = numpy.full((1, 1), 8, "float32"), Scaled(), Double()
        teacher(x), layer(x)
        teacher.temperature, teacher.shifts = 4.0, [1.0]
        keras.Sequential([keras.Input((1,)), layer]).save("saved.keras")
        def trial(_):
            assert isolate.current().index is None or is_frozen(keras)
            outputs = [float(model(x)[0, 0]) for model in (keras.models.load_model("saved.keras"), teacher, layer)]
            return [*outputs, keras.config.epsilon()], teacher
        ((values, returned),) = run(trial, [0])
        tell([values, returned.temperature])
    """
    program.same(IS_FROZEN + code, [[16, 3, 16, 0.5], 4])


@pytest.mark.slow
def test_the_scripts_pytree_classes_are_registered_as_in_the_caller(program):
    code = """
        import dataclasses, flax, flax.linen as nn, jax, jax.numpy as jnp, optax
        from flax.training import train_state
        jax.config.update("jax_numpy_rank_promotion", "warn")
        class Net(nn.Module):
            width: int = 2
            @nn.compact
            def __call__(self, x): return nn.Dense(self.width, kernel_init=nn.initializers.ones)(x).sum()
        class State(train_state.TrainState):
            extra: float = 3.0
            label: str = flax.struct.field(pytree_node=False, default="a")
        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Params:
            w: float
            b: float
        def trial(width):
            net, x = Net(width), jnp.ones(2)
            state = jax.jit(lambda s: s)(State.create(apply_fn=None, params={}, tx=optax.sgd(1), extra=5.0, label="b"))
            paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.flatten_with_path(Params(1, 2))[0]]
            value = float(net.apply(net.init(jax.random.key(0), x), x))
            return [value, float(state.extra), state.label, paths, jax.config.jax_numpy_rank_promotion]
        tell(run(trial, [3]))
    """
    program.same(code, [[6, 5, "b", [".w", ".b"], "warn"]])


def test_flags_environments_and_resolvers(program):
    program.write(
        net="from absl import flags\nWIDTH = flags.DEFINE_integer('width', 1, '')\ndef width(): return WIDTH.value"
    )
    code = """
        import gymnasium, net
        from absl import flags
        from omegaconf import OmegaConf
        FLAGS = flags.FLAGS
        flags.DEFINE_integer("epochs", 1, "")
        FLAGS(["train", "--epochs=5", "--width=7"])
        gymnasium.register("Mine-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=9)
        OmegaConf.register_new_resolver("twice", lambda n: 2 * n)
        cfg = OmegaConf.create({"size": "${twice:4}"})
        def trial(_): return [FLAGS.epochs, net.width(), gymnasium.make("Mine-v0").spec.max_episode_steps, cfg.size]
        tell(run(trial, [0, 1]))
    """
    program.same(code, [[5, 7, 9, 8]] * 2, ["map", "reusing pool"])


@pytest.mark.slow
def test_mlflow_logs_to_the_callers_run_and_leaves_it_open(program):
    code = """
        import mlflow, tempfile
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
    """
    program.same(code, [[True, True], {"loss1": 1, "loss2": 2}, "RUNNING"])


def test_an_open_wandb_run_is_named(program):
    code = "import wandb\nopened = wandb.init()\nrun(lambda _: wandb.run is None, [0])\nopened.finish()"
    program.said(code, "wandb.init", "wandb")


@pytest.mark.slow
def test_lightning_and_transformers_are_preloaded_and_ordinary_scripts_hear_nothing(program):
    code = """
        import lightning, torch, transformers
        from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
        lightning.seed_everything(0, workers=True)
        transformers.set_seed(0)
        transformers.logging.set_verbosity_error()
        torch.set_float32_matmul_precision("high")
        rows = [{"input_ids": torch.tensor([1, n]), "labels": n % 2} for n in range(4)]
        class Net(lightning.LightningModule):
            def __init__(self, lr):
                super().__init__()
                self.save_hyperparameters()
                self.layer, self.losses = torch.nn.Linear(2, 1), []
            def training_step(self, batch):
                loss = self.layer(batch["input_ids"].float()).square().mean()
                self.losses.append(loss.item())
                return loss
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), self.hparams.lr)
        def trial(lr):
            net = Net(lr)
            trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
            trainer.fit(net, torch.utils.data.DataLoader(rows, 2))
            config = BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
            arguments = TrainingArguments("out", learning_rate=lr, max_steps=2, report_to="none", save_strategy="no")
            steps = Trainer(BertForSequenceClassification(config), arguments, train_dataset=rows).train().global_step
            return [len(net.losses), steps, is_frozen(lightning, sys.modules["transformers.trainer"])]
        tell(run(trial, [0.1]))
    """
    assert program.run(IS_FROZEN + code, ["map"]) == ([[[2, 2, True]]], [])


def test_a_backend_adds_a_row(program):
    program.install(lib="STATE = {}\ndef set_mode(mode): STATE['mode'] = mode")
    code = """
        import lib
        class Lib(isolate.Backend):
            name = module = "lib"
            carries = ("lib.set_*",)
            def capture(self): return dict(lib.STATE)
            def restore(self, state): lib.STATE.update(state)
        isolate.register_backend(Lib)
        lib.set_mode("fast")
        tell(run(lambda _: lib.STATE["mode"], [0]))
    """
    program.same(code, ["fast"])
