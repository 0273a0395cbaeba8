"""Moving what a template imports into huge pages.

A fork copies an entry for each page, and an exit drops each again. With PyTorch loaded, that is most
of what a new process costs; a huge page takes one entry in place of 512.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from pathlib import Path

from .. import tree

# Linux 6.1 and later, where a worker's write still copies only a small page. Older kernels refuse it.
_MADV_COLLAPSE = 25
_SIZE = 2 << 20
_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_INTERVAL = 0.2


@contextlib.contextmanager
def gathering() -> Iterator[int | None]:
    """Do the copying on a thread, since an import leaves the other cores idle. Yields its native id."""
    done = threading.Event()

    def work() -> None:
        with contextlib.suppress(OSError):
            while not done.wait(_INTERVAL) and allowed():
                _collapse(done)

    thread = threading.Thread(target=work, name="isolate-hugepages", daemon=True)
    with contextlib.suppress(RuntimeError):  # at the limit of threads; this only saves time
        thread.start()
    try:
        yield thread.native_id
    finally:
        done.set()
        if thread.native_id:
            thread.join()


def allowed() -> bool:
    # The call itself would ignore "never". Where huge pages are larger, half-empty ones waste too much.
    with contextlib.suppress(OSError):
        enabled, size = ((_SETTINGS / name).read_text() for name in ("enabled", "hpage_pmd_size"))
        return "[never]" not in enabled and int(size) == _SIZE
    return False


def _collapse(done: threading.Event) -> None:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        if line.rstrip().endswith((b" 0", b"[heap]")) and b" rw-p " in line and not done.is_set():
            low, high = (int(address, 16) for address in line.partition(b" ")[0].split(b"-"))
            low, high = low + -low % _SIZE, high - high % _SIZE
            if low < high:  # it skips what is untouched or done, and a failure changes nothing
                tree.libc.madvise(ctypes.c_void_p(low), ctypes.c_size_t(high - low), _MADV_COLLAPSE)
