"""Waiting for a service, with visible progress."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ...module_utils.common.errors import MusterError
from ..text.names import listed

FIRST_PAUSE = 0.5  # doubled after each look
MAX_PAUSE = 10
REMINDER = 60


@dataclass(frozen=True)
class Waiter:
    timeout: float
    variable: str  # the one that sets `timeout`
    say: Callable[[str], None]
    end_if_orphaned: Callable[[], None]

    def until(self, what: str, outstanding: Callable[[], str | None]) -> None:
        """`outstanding` says what is still missing, and gives nothing once the wait is over."""
        start = time.monotonic()
        pause, said, said_at = FIRST_PAUSE, None, 0.0
        while status := outstanding():
            waited = time.monotonic() - start
            if waited >= self.timeout:
                raise MusterError(f"Gave up waiting for {what} after {self.timeout:g} s ({self.variable}): {status}")
            if status != said or waited - said_at >= REMINDER:
                self.say(f"  {int(waited) // 60}:{int(waited) % 60:02d} waiting for {what}: {status}")
                said, said_at = status, waited
            time.sleep(min(pause, self.timeout - waited))
            pause = min(pause * 2, MAX_PAUSE)
            self.end_if_orphaned()


def by_state(states: Mapping[str, str]) -> str:
    """`a and b (queued), c (taken)`, or nothing for no names."""
    alike = defaultdict(list)
    for name, state in states.items():
        alike[state].append(name)
    return ", ".join(f"{listed(names)} ({state})" for state, names in alike.items())
