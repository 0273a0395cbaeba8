"""The environment variables that trials get."""

from __future__ import annotations

from isolate._results.replay import DEFAULT_HASH_SEED
from isolate._workers.wire.messages import SCRIPT_VARIABLE, Job

THREADS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# Left over from a launcher above the caller, they would make a trial join someone else's group.
_DISTRIBUTED = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
_DISTRIBUTED_TOO = ("NODE_RANK", "MASTER_ADDR", "MASTER_PORT", "ROLE_RANK", "ROLE_WORLD_SIZE", "ROLE_NAME")
# So would a batch system's or MPI's. Lightning also takes them for its rank, and only rank 0 writes logs.
_TASKS = ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_NPROCS", "PMI_RANK", "PMI_SIZE", "PMIX_RANK")
_LAUNCHERS = ("TORCHELASTIC_", "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_", "JSM_NAMESPACE_")
# These change what a trial computes. The rest describe the caller's machine, or may be secrets.
PORTABLE = (*THREADS, SCRIPT_VARIABLE, "PYTHONHASHSEED", "CUBLAS_WORKSPACE_CONFIG")


def portable(job: Job) -> dict[str, str]:
    """Return those of the caller's variables that follow its trials to another machine."""
    return {
        name: job.environment[name] for name in job.environment.keys() & {*PORTABLE, *job.import_variables}
    }


def for_sweep(job: Job, default_threads: int) -> tuple[dict[str, str], int | None]:
    """Return the trials' environment, and their thread count unless the user's variables decide it."""
    inherited = {
        name: value
        for name, value in job.environment.items()
        if name not in (*_DISTRIBUTED, *_DISTRIBUTED_TOO, *_TASKS) and not name.startswith(_LAUNCHERS)
    }
    env = {k: v for k, v in {**job.import_variables, **inherited, **job.env}.items() if v is not None}
    if not env.get("PYTHONHASHSEED", "").isdigit():  # or a set's order would depend on the template
        env["PYTHONHASHSEED"] = DEFAULT_HASH_SEED
    if job.threads:
        return env | dict.fromkeys(THREADS, str(job.threads)), job.threads
    if omp := env.get("OMP_NUM_THREADS"):  # the other libraries follow it unless their own is set
        return env, int(omp) if omp.isdigit() and int(omp) and "MKL_NUM_THREADS" not in env else None
    threads = None if "MKL_NUM_THREADS" in env else default_threads
    return dict.fromkeys(THREADS, str(default_threads)) | env, threads


def for_rank(rank: int, ranks: int) -> dict[str, str | None]:
    """Return what torchrun sets, apart from the rendezvous."""
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        **dict.fromkeys(("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
    }
