"""Poll a provider until a condition holds, printing progress and enforcing a timeout."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ...module_utils.common.errors import MusterError
from ..text.names import listed

FIRST_POLL_INTERVAL = 0.5  # doubled after each poll
MAX_POLL_INTERVAL = 10
PROGRESS_INTERVAL = 60


@dataclass(frozen=True)
class Waiter:
    timeout: float
    variable: str  # the variable that sets `timeout`, for the error message
    say: Callable[[str], None]
    end_if_orphaned: Callable[[], None]

    def until(self, what: str, outstanding: Callable[[], str | None]) -> None:
        """Poll `outstanding`, which describes what is still pending, until it returns nothing."""
        start = time.monotonic()
        pause, last_status, printed_at = FIRST_POLL_INTERVAL, None, 0.0
        while status := outstanding():
            waited = time.monotonic() - start
            if waited >= self.timeout:
                raise MusterError(f"Gave up waiting for {what} after {self.timeout:g} s ({self.variable}): {status}")
            if status != last_status or waited - printed_at >= PROGRESS_INTERVAL:
                self.say(f"  {int(waited) // 60}:{int(waited) % 60:02d} waiting for {what}: {status}")
                last_status, printed_at = status, waited
            time.sleep(min(pause, self.timeout - waited))
            pause = min(pause * 2, MAX_POLL_INTERVAL)
            self.end_if_orphaned()


def by_state(states: Mapping[str, str]) -> str:
    """Group names by state, as in `a and b (queued), c (taken)`."""
    names_by_state = defaultdict(list)
    for name, state in states.items():
        names_by_state[state].append(name)
    return ", ".join(f"{listed(names)} ({state})" for state, names in names_by_state.items())
