"""What a command's exit and its last output say about why it failed."""

from __future__ import annotations

import re
import shlex
import signal
from collections.abc import Iterator, Mapping, Sequence

from isolate._backend import Backend, Fault
from isolate._errors import TrialCrashed, TrialError, TrialFailed, TrialOutOfMemory
from isolate._gpu import faults
from isolate._text import escaped, indent, printable, shorten

_TAIL_BYTES = 4096
_TAIL_LINES = 20
_TELLING = 2000  # characters. Before those, a framework may have run out of memory and recovered.


class LastOutput:
    def __init__(self) -> None:
        self._both = self._errors = b""

    def add(self, data: bytes, may_be_error: bool) -> None:
        self._both = (self._both + data)[-_TAIL_BYTES:]
        if may_be_error:
            self._errors = (self._errors + data)[-_TAIL_BYTES:]

    def fault(self, backends: Sequence[Backend]) -> Fault | None:
        text = _text(self._both)[-_TELLING:]
        found = (backend.diagnose_output(text) for backend in backends)
        return next(filter(None, found), None) or faults.of_text(text)

    def refusals(self, caps: Mapping[str, str | None]) -> Iterator[str]:
        """Yield a warning for each variable of ours whose option the program has complained of."""
        for name, text in caps.items():
            if any(option in _text(self._both) for option in re.findall(r"\w{16,}", text or "")):
                yield (
                    f"A command may have refused {name}={text}, which isolate sets for its cap. Older "
                    f"frameworks do. Fix: begin the command with `env -u {name}`; it is then only watched."
                )

    def error(self, words: Sequence[str], code: int, exception: str, fault: Fault | None) -> TrialError:
        """`exception` is the one that ended a Python script, if any did."""
        if code < 0:
            names = {member.value: member.name for member in signal.Signals}
            summary = f"died of {names.get(-code, f'signal {-code}')}"
        else:
            why = exception or _text(self._errors).rpartition("\n")[2].strip()
            summary = f"exited with code {code}" + (f": {why}" if why else "")
        lines = [f"{shorten(escaped(shlex.join(words)), 300)} {summary}"]
        if output := _text(self._both).splitlines()[-_TAIL_LINES:]:
            lines += ["Last output:", indent("\n".join(output))]
        is_memory = fault and fault.kind == "gpu_memory" and fault.certain
        kind = TrialOutOfMemory if is_memory else TrialCrashed if code < 0 else TrialFailed
        error = kind("\n".join(lines), summary=summary)
        error.signal, error.exit_code = (-code, None) if code < 0 else (None, code)
        return error


def _text(tail: bytes) -> str:
    return printable(tail.decode(errors="replace")).rstrip()
