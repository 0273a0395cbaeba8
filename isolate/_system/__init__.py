"""All that differs between operating systems. `posix` and `windows` offer the same names."""

import os
import sys

if sys.platform == "win32":
    from .windows import conventions, files, pipes, processes, stacks, waits
else:
    from .posix import conventions, files, pipes, processes, stacks, waits

__all__ = ["conventions", "files", "is_portable", "pipes", "processes", "stacks", "waits"]


def is_portable() -> bool:
    """Tell whether workers are spawned. Only Linux can fork a template that has imported a framework."""
    return sys.platform != "linux" or os.environ.get("ISOLATE_PORTABLE") == "1"
