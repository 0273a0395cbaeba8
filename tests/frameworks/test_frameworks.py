"""What is particular to PyTorch, TensorFlow and Keras."""

import pytest

from gpusim import MIB

pytestmark = pytest.mark.frameworks


def test_torch_values_and_data_travel(script, machine):
    gpus = machine([8192, 8192])
    running = script(
        """
        import io, pickle, torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
                self.b.weight = self.a.weight
            def forward(self, x): return self.b(self.a(x))

        big = torch.ones(200 * MIB // 4)
        def trial(what):
            if what == "data":
                before = private_mib()
                big[0] = 5
                total = int(big[:1000].sum()), float(big.max())
                return total, private_mib() - before
            if what == "untouched":
                return torch.ones(2).sum().item()
            torch.save(Net(), io.BytesIO())
            return Net().to(isolate.device()), big[:3].cuda(), big[5], torch.ones(2, dtype=torch.bfloat16)

        values = isolate.map(trial, ["data", "values", "untouched"], may_differ="big")
        (total, private), (net, gpu, view, half), _ = values
        tell([total, private < 100, big[0].item()])
        tell([type(net) is Net, net.a.weight is net.b.weight, list(net(torch.ones(2)).shape)])
        tell([gpu.tolist(), str(gpu.device), len(pickle.dumps(view)) < 1000, str(half.dtype)])
        """,
        on=gpus,
    )
    assert running.finish() == [
        [[1004, 5], True, 1],
        [True, True, [2]],
        [[1, 1, 1], "cpu", True, "torch.bfloat16"],
    ]
    (context,) = gpus.ledger()
    assert context.pid != running.pid
    # Apart from the question about the cards' order, only the trial that wanted CUDA started it.
    assert [event.pid for event in gpus.events("init") if event.detail != "(unset)"] == [context.pid]


def test_caller_that_uses_cuda_and_captures_a_cuda_tensor(script, machine):
    gpus = machine([8192, 8192])
    running = script(
        """
        import torch
        torch.ones(1000, 1000) @ torch.ones(1000, 1000)
        mine = torch.tensor([1, 2]).cuda()
        for _ in range(2):
            tell(isolate.map(lambda _: (str(mine.device), mine.tolist()), [0], devices=[1]))
        """,
        on=gpus,
    )
    assert running.finish() == [[["cuda:0", [1, 2]]]] * 2
    assert [(context.card, context.pid == running.pid) for context in gpus.ledger()] == [
        (0, True),
        *[(1, False)] * 2,
    ]


@pytest.mark.slow
def test_both_frameworks_imported_inside_one_sweep(script, machine):
    gpus = machine([16384], kernels="skip")
    running = script(
        """
        def trial(framework, mib):
            if framework == "torch":
                import torch
                torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")
            else:
                import tensorflow as tf
                tf.compat.v1.Session(config=tf.compat.v1.ConfigProto())  # must not escape the cap either
                tf.fill([mib, MIB // 4], 1.0)
        grid = {"mib": [500, 1500], "framework": ["torch", "tensorflow"]}
        results = isolate.map(trial, grid, memory="1GB", n_jobs=2, on_error="keep")
        tell([type(value).__name__ for value in results])
        """,
        on=gpus,
    )
    assert running.finish() == [["NoneType", "NoneType", "TrialOutOfMemory", "TrialOutOfMemory"]]
    assert len(gpus.ledger()) == 4 and max(context.peak_bytes for context in gpus.ledger()) <= 1524 * MIB


KERAS = """
import keras, numpy
class Twice(keras.layers.Layer):
    def call(self, x): return 2 * x
def squash(x): return keras.ops.tanh(x)
def loss(true, predicted): return keras.ops.mean((true - predicted) ** 2)
x = numpy.ones((4, 3), "float32")
def trial(_):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1, squash), Twice()])
    model.compile("sgd", loss)
    history = model.fit(x, x[:, :1], epochs=2, verbose=0)
    return model, history, model.predict(x, verbose=0)
(model, history, predicted), (_, _, other) = isolate.map(trial, range(2), devices="cpu", seed=0)
tell([type(model.layers[-1]) is Twice, len(history.history["loss"]), isinstance(history, keras.callbacks.History)])
tell([numpy.allclose(m.predict(x, verbose=0), predicted) for m in (model, history.model)])
tell(numpy.allclose(predicted, other))
"""


@pytest.mark.slow
def test_keras_on_tensorflow_comes_back_without_a_context(script, machine):
    gpus = machine([8192, 8192])
    running = script(KERAS, on=gpus, env={"KERAS_BACKEND": "tensorflow"})
    assert running.finish() == [[True, 2, True], [True, True], False]
    assert gpus.ledger() == [] and running.stderr.count("now uses the CPU only") == 1


@pytest.mark.slow
def test_keras_on_torch_comes_back(script):
    env = {"KERAS_BACKEND": "torch", "CUDA_VISIBLE_DEVICES": ""}
    assert script(KERAS, env=env).finish() == [[True, 2, True], [True, True], False]


@pytest.mark.slow
def test_keras_backend_chosen_inside_the_trial_is_pinned_and_capped(script, machine):
    gpus = machine([8192, 8192], kernels="skip")
    running = script(
        """
        def trial(mib):
            os.environ["KERAS_BACKEND"] = "torch"
            import keras
            keras.ops.empty([mib, MIB // 4])
            return keras.backend.backend()
        results = isolate.map(trial, [500, 1500], devices=[1], memory="1GB", on_error="keep")
        tell([results[0], type(results[1]).__name__])
        """,
        on=gpus,
    )
    assert running.finish() == [["torch", "TrialOutOfMemory"]]
    assert [context.card for context in gpus.ledger()] == [1, 1]


@pytest.mark.slow
def test_called_tf_function_and_private_names(script):
    assert script(
        """
        import tensorflow as tf
        from tensorflow.python.eager import context
        @tf.function
        def double(x): return 2 * x
        double(tf.constant(1))
        tell(isolate.map(lambda n: int(double(tf.constant(n))), [4], devices="cpu"))
        tell([context.context()._initialized, callable(context.context().ensure_initialized)])
    """,
        env={"CUDA_VISIBLE_DEVICES": ""},
    ).finish() == [[8], [True, True]]


def test_private_names_of_torch():
    import torch

    assert callable(torch.cuda._lazy_call)
    assert callable(torch._C._cuda_setMemoryFraction) and callable(torch._C._cuda_getDeviceCount)


@pytest.mark.slow
def test_compiled_and_scripted_code_travels(script):
    assert script("""
        import torch
        @torch.compile(backend="eager")
        def compiled(x): return x + torch.compiler.is_compiling()
        @torch.jit.script
        def scripted(x): return 2 * x
        def trial(_):
            one = torch.ones(1)
            return compiled(one).item(), scripted(one).item(), torch.jit.trace(torch.nn.ReLU(), one)
        ((a, b, traced),) = isolate.map(trial, [0], devices="cpu")
        tell([a, b, traced(-torch.ones(1)).item()])
    """).finish() == [[2, 2, 0]]
