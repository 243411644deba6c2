"""The limit on a hunt's time."""

from time import monotonic

from tensorop_cli.check.results import Cause

TIMED_OUT = "timed-out"


class Clock:
    """No input is begun after `seconds`, nor one whose calls look like taking so long."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds, self._start = seconds, monotonic()
        self._slowest = 0.0, 1

    @property
    def is_over(self) -> bool:
        return self._seconds is not None and monotonic() - self._start > self._seconds

    def note(self, elements: int, seconds_a_call: float) -> None:
        self._slowest = max(self._slowest, (seconds_a_call, elements))

    def objection(self, elements: int) -> str | None:
        seconds, size = self._slowest
        if self._seconds is None:
            return None
        if self.is_over:
            return f"the timeout of {self._seconds:g} s was reached"
        # A slow kernel must not be started on so much that it is taken for a hung one.
        if elements > size and 2 * seconds * elements / size > self._seconds:
            return f"the kernel is too slow for the timeout of {self._seconds:g} s"
        return None


def timed_out(seconds: float) -> Cause:
    fix = "look for a loop or a wait that never ends, or else allow more time"
    return Cause(TIMED_OUT, f"the kernel gave no answer within {seconds:g} s", fix)
