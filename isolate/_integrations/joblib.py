"""A joblib backend, through which scikit-learn's searches use device slots."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from isolate._api.options import OPTIONS, parse
from isolate._api.pool import Pool
from isolate._errors import require, warn
from isolate._gpu.visibility import devices
from isolate._system.resources import usable_cores
from isolate._text import suggestion

_WITHOUT = ("unpack", "on_error", "resume", "fixed")
# What joblib passes to every backend, and what only its own backends take.
_JOBLIBS = {"context", "max_nbytes", "mmap_mode", "prefer", "require", "temp_folder", "verbose"}
_JOBLIBS |= {"idle_worker_timeout", "inner_max_num_threads", "maxtasksperchild"}


def register_joblib() -> None:
    """Add the backend "isolate": `joblib.parallel_config(backend="isolate", per_device=2)`."""
    joblib = require("joblib", "register_joblib()")
    backend = type("IsolateBackend", (_Methods, joblib.parallel.ParallelBackendBase), {})
    joblib.register_parallel_backend("isolate", backend)


def _check(options: dict[str, Any]) -> None:
    for name in parse("The isolate backend", options, without=_WITHOUT).by_point:
        raise TypeError(
            f"The isolate backend cannot take a function for {name}=: joblib sends calls in batches"
        )


class _Methods:
    """joblib's backend interface, kept apart from its base class so that joblib is imported only on use."""

    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_timeout = True

    def __init__(self, nesting_level: int | None = None, **options: Any) -> None:
        super().__init__(nesting_level=nesting_level)  # type: ignore[call-arg]
        _check(options)
        self._configured = self._options = options
        self._pool: Pool | None = None
        self._n_jobs: int | None = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs=0 has no meaning")
        slots = n_jobs if n_jobs and n_jobs > 0 else self._pool.slots if self._pool else None
        # Told of a single slot, joblib would run everything in the caller, unpinned.
        return max(2, slots or len(devices()) or usable_cores())

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **given: Any) -> int:
        """`given` holds the keywords of this `Parallel`, which win over those of `parallel_config`."""
        names = list(OPTIONS)
        for name in sorted(given.keys() - _JOBLIBS - set(names)):
            warn(f"The isolate backend has no option {name!r}, and ignores it.{suggestion(name, names)}")
        self._options = self._configured | {name: given[name] for name in names if name in given}
        _check(self._options)
        self.parallel = parallel
        self._n_jobs = n_jobs if n_jobs and n_jobs > 0 else None
        self._open()
        return self.effective_n_jobs(n_jobs)

    def _open(self) -> Pool:
        self._pool = self._pool or Pool(n_jobs=self._n_jobs, **self._options)
        return self._pool

    def submit(
        self, func: Callable[[], Any], callback: Callable[[Future[Any]], Any] | None = None
    ) -> Future[Any]:
        future = self._open().submit(func)
        if callback:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def terminate(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.shutdown()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.terminate()
