"""Every option, defined once: the type that editors check, and its default, check and help text."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Protocol, TypedDict

from isolate._backend import Backend

from . import checks

_Path = str | os.PathLike[str]


class _Card(Protocol):
    """A device object, a framework's or ours."""

    @property
    def index(self) -> int | None: ...


class _Pruner(Protocol):
    def prune(self, study: Any, trial: Any) -> bool: ...


class Option(NamedTuple):
    default: Any
    check: Callable[[str, Any], Any]
    help: str


class _Sizes(TypedDict, total=False):
    memory: Annotated[
        str | float | Callable[[Any], str | float | None] | None,
        Option(
            None,
            checks.memory,
            'The GPU memory cap of each trial: "6GB", or a share of the card such as 0.5. Alone, it packs '
            "as many trials as fit.",
        ),
    ]
    gpus_per_trial: Annotated[
        int | Callable[[Any], int | None], Option(1, checks.whole, "GPUs that one trial's process sees.")
    ]
    trial_timeout: Annotated[
        float | Callable[[Any], float | None] | None,
        Option(None, checks.optional_seconds, "Seconds that a trial may run."),
    ]


class SizeOptions(_Sizes, total=False):
    """Those that can differ from trial to trial."""

    ranks: Annotated[
        int | Callable[[Any], int | None],
        Option(
            0,
            checks.whole,
            "Processes for each trial, one GPU each, with torchrun's variables. Not given: one process, "
            "in no process group.",
        ),
    ]


class LaunchOptions(_Sizes, total=False):
    """Those of `launch`, which takes the fewest. Every other entry point takes them too."""

    devices: Annotated[
        str | Iterable[object] | _Card,
        Option(
            "auto",
            checks.devices,
            'Where trials run: "auto", "free" (GPUs that nobody else uses), "cpu", or GPUs such as [0, 1].',
        ),
    ]
    per_device: Annotated[
        int | Literal["auto"] | None,
        Option(
            None,
            checks.per_device,
            'Trials at once on each GPU, each with an equal share of it. "auto" measures and decides.',
        ),
    ]
    mps: Annotated[
        bool,
        Option(
            False,
            checks.flag,
            "Run NVIDIA's MPS for this sweep, so that the kernels of trials on one GPU overlap. It takes only "
            "GPUs on which nobody else computes.",
        ),
    ]
    context_overhead: Annotated[
        str | None,
        Option(
            None, checks.size, "GPU memory to book for each trial's CUDA context, in place of measuring it."
        ),
    ]
    n_jobs: Annotated[
        int | None,
        Option(
            None,
            checks.n_jobs,
            "The most trials at once. Above the GPU count, it packs to reach that number.",
        ),
    ]
    cluster: Annotated[
        Literal["ray"] | None, Option(None, checks.cluster, '"ray": use every node of a Ray cluster.')
    ]
    backend: Annotated[
        str | Backend | type[Backend] | None,
        Option(
            "auto",
            checks.backend,
            'What pins and caps: "auto", the name of a framework, a Backend, or None for visibility only.',
        ),
    ]
    reuse: Annotated[
        bool,
        Option(
            False,
            checks.flag,
            "Keep a slot's process for the next trial. State can then leak from one to the next.",
        ),
    ]
    preload: Annotated[bool, Option(True, checks.flag, "False starts each worker as a clean interpreter.")]
    initializer: Annotated[
        Callable[..., object] | None,
        Option(None, checks.function, "A function to run in each new process, after pinning."),
    ]
    initargs: Annotated[
        tuple[Any, ...] | list[Any], Option((), checks.arguments, "The initializer's arguments.")
    ]
    env: Annotated[
        Mapping[str, _Path | float | None] | None,
        Option(None, checks.env, "Extra variables for trials. None unsets one."),
    ]
    threads: Annotated[
        int | None,
        Option(None, checks.whole, "CPU threads for each trial. Not given: the usable cores, shared out."),
    ]
    seed: Annotated[
        int | None,
        Option(None, checks.count, "Seeds each trial's random generators from this number and its point."),
    ]
    fixed: Annotated[
        Mapping[str, Any] | None,
        Option(None, checks.keywords, "Keywords for every trial, sent once and kept out of its parameters."),
    ]
    may_differ: Annotated[
        str | Iterable[_Path],
        Option(
            (),
            checks.names,
            "Variables, packages and files that are meant to differ from a loop. They get no error, no warning "
            "and no waiting.",
        ),
    ]
    stall_timeout: Annotated[
        float | None,
        Option(None, checks.optional_seconds, "Seconds that a trial may go without output or a report."),
    ]
    exit_timeout: Annotated[
        float, Option(10.0, checks.seconds, "Seconds that a process may take to exit after its trial.")
    ]
    stop_timeout: Annotated[
        float | None,
        Option(
            None,
            checks.seconds,
            "Seconds between SIGTERM and SIGKILL. Not given: 1, or 30 if the SIGTERM came from outside.",
        ),
    ]
    retries: Annotated[int, Option(0, checks.count, "Further attempts after a failure.")]
    directory: Annotated[
        _Path | None,
        Option(
            None, checks.path, "A folder for the record of the sweep, with a folder in it for each trial."
        ),
    ]
    on_change: Annotated[
        Literal["rerun", "keep"],
        Option(
            "rerun",
            checks.one_of("rerun", "keep"),
            'If the code or the inputs of a recorded trial have changed: "rerun" runs it again in a new folder, '
            'and "keep" keeps its result or goes on from its files.',
        ),
    ]
    progress: Annotated[
        bool | Literal["auto"],
        Option("auto", checks.one_of("auto", True, False), "Whether to show the live view."),
    ]
    output: Annotated[
        Literal["stream", "quiet"],
        Option(
            "stream",
            checks.one_of("stream", "quiet"),
            '"stream" shows what trials print, and "quiet" does not.',
        ),
    ]
    log_dir: Annotated[
        _Path | None, Option(None, checks.path, "A folder that gets one file of output for each trial.")
    ]


class PoolOptions(LaunchOptions, SizeOptions):
    """Those of `Pool`."""


class StudyOptions(PoolOptions, total=False):
    """Those of `optimize`."""

    minimize: Annotated[
        str | None,
        Option(
            None,
            checks.metric,
            'The goal of the sweep: a key of the value, else a reported metric, or "value". Lower is better.',
        ),
    ]
    maximize: Annotated[str | None, Option(None, checks.metric, "As minimize, where higher is better.")]


class MapOptions(StudyOptions, total=False):
    prune: Annotated[
        bool | _Pruner | None,
        Option(
            None,
            checks.pruner,
            "Stop trials that are behind, by their reports of the goal: True for successive halving, or an "
            "Optuna pruner.",
        ),
    ]
    unpack: Annotated[
        bool | None,
        Option(
            None,
            checks.flag,
            "Whether a point is passed as keywords. Not given: as the function's signature suggests.",
        ),
    ]
    on_error: Annotated[
        Literal["raise", "stop", "keep"],
        Option(
            "raise",
            checks.one_of("raise", "stop", "keep"),
            'After a failure, "raise" finishes the others first, "stop" raises at once, and "keep" '
            "returns the error in the place of the value.",
        ),
    ]
    resume: Annotated[
        _Path | None,
        Option(None, checks.path, "A file that records finished trials, so that the next call skips them."),
    ]


OPTIONS: dict[str, Option] = {name: hint.__metadata__[0] for name, hint in MapOptions.__annotations__.items()}
ONLY_FOR_GRIDS = frozenset(OPTIONS.keys() - PoolOptions.__annotations__.keys())
