"""Moving what a template imports into huge pages.

A fork copies an entry for each page, and an exit drops each again. With PyTorch loaded, that is most
of what a new process costs; a huge page takes one entry in place of 512.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import re
import signal
from _thread import allocate_lock, get_native_id, start_new_thread
from collections.abc import Iterator
from pathlib import Path

from isolate._system.posix.files import libc

# Linux 6.1 and later, where a worker's write still copies only a small page. Older kernels refuse it.
_MADV_COLLAPSE = 25
_SIZE = 2 << 20
_LARGEST = 4 << 30  # a mapping beyond this is a reservation, and slow to look through
_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_INTERVAL = 0.2


@contextlib.contextmanager
def gathering() -> Iterator[list[int]]:
    """Do the copying on a thread, since an import leaves the other cores idle. Yields its id, in a list.

    Imports must not notice it: `threading` does not list it, and it takes no signal.
    """
    ids: list[int] = []
    started, stop, finished = locks = [allocate_lock() for _ in range(3)]
    for lock in locks:
        lock.acquire()

    def work() -> None:
        ids.append(get_native_id())
        started.release()
        try:
            while not stop.acquire(timeout=_INTERVAL) and allowed():
                for start, length in _dense_ranges():
                    if stop.locked():  # it skips what is done already, and a failure changes nothing
                        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_COLLAPSE)
        finally:
            finished.release()

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with contextlib.suppress(RuntimeError):  # at the limit of threads; this only saves time
        start_new_thread(work, ())
        started.acquire()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield ids
    finally:
        stop.release()
        if ids:
            finished.acquire()


def allowed() -> bool:
    # The call itself would ignore "never". Where huge pages are larger, half-empty ones waste too much.
    with contextlib.suppress(OSError):
        enabled, size = ((_SETTINGS / name).read_text() for name in ("enabled", "hpage_pmd_size"))
        return "[never]" not in enabled and int(size) == _SIZE
    return False


def _dense_ranges() -> Iterator[tuple[int, int]]:
    """Yield the anonymous memory that is mostly in use. A huge page would fill in the rest."""
    pages = _SIZE // mmap.PAGESIZE
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        if b" rw-p " not in line or not line.rstrip().endswith((b" 0", b"[heap]")):
            continue
        low, high = (int(address, 16) for address in line.partition(b" ")[0].split(b"-"))
        low, high = low + -low % _SIZE, high - high % _SIZE
        if 0 < high - low <= _LARGEST:
            present = ctypes.create_string_buffer((high - low) // mmap.PAGESIZE)
            libc.mincore(ctypes.c_void_p(low), ctypes.c_size_t(high - low), present)
            flags = present.raw
            dense = bytes(flags.count(0, at, at + pages) <= pages // 4 for at in range(0, len(flags), pages))
            for run in re.finditer(b"\1+", dense):
                yield low + run.start() * _SIZE, len(run[0]) * _SIZE
