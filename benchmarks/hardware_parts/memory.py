"""What frameworks hold, what caps hold, and what is said when memory runs out."""

import isolate

from . import card, models
from .card import MIB
from .models import sized
from .rows import KIND, record, trying

CAP = 1024 * MIB
CHUNK = 64 * MIB
CAPS = ("200MB", "400MB", "700MB", "1GB", "1500MB", "2GB")
LARGE_IMAGES = (sized(128, 8), sized(64, 2))  # side and batch: a layer's output is 256 MiB


def one_trial(function, **options):
    return isolate.map(function, [0], progress=False, **options).trials[0]


def used_now():
    return 0 if KIND == "cpu" else card.memory().used


def record_outside(stage, before, in_allocator):
    if KIND == "cpu":
        record(stage, "ran")
    else:
        record(
            stage, (card.held(before) - in_allocator) // MIB, "MiB", f"{in_allocator // MIB} MiB inside it"
        )


def outside_torch():
    before = used_now()

    def trial(_):
        import torch

        def reached(stage):
            if KIND != "cpu":
                torch.cuda.synchronize()
            record_outside(stage, before, torch.cuda.memory_reserved())

        square = torch.ones(256, 256).to(isolate.device())
        reached("after one tensor")
        if KIND == "simulated":  # it runs no kernels
            return
        square @ square
        reached("after a matmul")
        model, images = models.torch_conv_net(32, 8)
        model(images).sum().backward()
        reached("after a convolution's backward pass")
        torch.compile(lambda x: (x @ x).sin().relu())(square)
        reached("after torch.compile")

    with trying("the next stage"):
        one_trial(trial)


def jax_device():
    import jax

    (device,) = jax.local_devices()
    if KIND != "cpu" and device.platform == "cpu":
        raise RuntimeError("JAX found no GPU")
    return device


def outside_jax():
    before = used_now()

    def trial(_):
        import jax

        def reached(stage):
            stats = jax_device().memory_stats() or {}
            record_outside(stage, before, max(stats.get("pool_bytes", 0), stats.get("bytes_in_use", 0)))

        square = jax.numpy.ones((256, 256)).block_until_ready()
        reached("after one array")
        (square @ square).block_until_ready()
        reached("after a matmul")
        models.jax_conv_gradient(32, 8)
        reached("after a convolution's gradient, under jit")

    with trying("the next stage"):
        one_trial(trial, **sized({"memory": "2GB"}, {}))


def train_torch(_):
    model, images = models.torch_conv_net(*LARGE_IMAGES)
    loss = model(images).sum()
    loss.backward()
    return loss.item()


def train_jax(_):
    jax_device()
    models.jax_conv_gradient(*LARGE_IMAGES)


def errors(framework):
    """The net is sound, so a failure that isolate does not put down to memory is a text that it lacks."""
    train = train_torch if framework == "torch" else train_jax
    options = {"memory": sized(lambda cap: cap, None), "on_error": "keep", "progress": False}
    for trial in isolate.imap(train, sized(CAPS, ["no cap"]), **options):
        if trial.ok:
            record(trial.params, "fits")
            continue
        known, cause = isinstance(trial.error, isolate.TrialOutOfMemory), trial.error.__cause__
        text = f"{type(cause).__name__}: {cause}" if cause else str(trial.error)
        record(trial.params, "out of memory" if known else "other error", note=text[:2000], ok=known)


def fill(take, before):
    """Allocate until refused, or to twice the cap. Say how far it got."""
    kept = [take()]
    try:
        while len(kept) * CHUNK < 2 * CAP:
            kept.append(take())
    finally:
        isolate.report(allocated=len(kept) * CHUNK, held=card.held(before))


def fill_torch(before):
    import torch

    fill(lambda: torch.empty(CHUNK, dtype=torch.uint8, device="cuda"), before)


def fill_jax(before):
    import jax

    jax_device()
    fill(lambda: jax.numpy.zeros(CHUNK // 4, "float32").block_until_ready(), before)


def check_cap(what, function, env=None):
    with trying(what):
        options = {"memory": f"{CAP // MIB}MB", "env": env, "on_error": "keep", "progress": False}
        (trial,) = isolate.map(function, [used_now()], **options).trials
        if not (trial.ok or (trial.metrics and isinstance(trial.error, isolate.TrialOutOfMemory))):
            raise trial.error
        allocated, held = trial.metrics["allocated"], trial.metrics["held"]
        note = (
            f"under a cap of {CAP // MIB} MiB it allocated {allocated // MIB}, and held {held // MIB} in all"
        )
        record(what, "holds" if allocated <= CAP else "BROKEN", note=note, ok=allocated <= CAP)


def caps_torch():
    check_cap(
        "the default allocator", fill_torch, {"PYTORCH_CUDA_ALLOC_CONF": None, "PYTORCH_ALLOC_CONF": None}
    )
    # The simulated driver has no cudaMallocAsync.
    for option in ("expandable_segments:True", *sized(["backend:cudaMallocAsync"], [])):
        check_cap(option, fill_torch, {"PYTORCH_CUDA_ALLOC_CONF": option})


def caps_jax():
    check_cap("the default allocator", fill_jax)


def peak():
    for benchmark in (False, True) if KIND != "simulated" else ():

        def trial(point, benchmark=benchmark):
            import torch

            torch.backends.cudnn.benchmark = benchmark
            train_torch(point)

        what = f"peak_memory, cudnn.benchmark={benchmark}"
        with trying(what):
            found = one_trial(trial).peak_memory
            record(what, "ran") if KIND == "cpu" else record(what, found // MIB, "MiB")
    if KIND != "cpu":
        memory = card.memory()
        record("NVML's total", memory.total // MIB, "MiB", f"of which {memory.reserved // MIB} are reserved")
        record("CUDA's total", card.cuda_total() // MIB, "MiB")
        record("isolate's total", isolate.devices()[0].memory_total // MIB, "MiB")
