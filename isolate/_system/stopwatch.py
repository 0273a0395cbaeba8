"""Time for deadlines, which passes only while somebody is watching."""

import time

_LONGEST_STEP = 0.5


class Stopwatch:
    """Monotonic seconds, less the gaps between readings. Read it at least twice a second.

    A longer gap means that the reader was suspended or starved. Whatever it waits for may have been
    held up by that, or may have finished unseen, so the gap must not run down a deadline.
    """

    def __init__(self) -> None:
        self._watched = self._last = time.monotonic()

    def read(self) -> float:
        last, self._last = self._last, time.monotonic()
        self._watched += min(self._last - last, _LONGEST_STEP)
        return self._watched
