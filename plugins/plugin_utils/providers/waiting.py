"""Poll a provider until a condition holds, printing progress and enforcing a timeout."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from .http import is_transient

FIRST_POLL_INTERVAL = 0.5  # doubled after each poll
MAX_POLL_INTERVAL = 10
PROGRESS_INTERVAL = 60
RETRY_TIMEOUT = 120  # for a request of a teardown that meets server errors

T = TypeVar("T")


class WaitTimeout(MusterError):
    pass


@dataclass(frozen=True)
class Waiter:
    timeout: float
    variable: str  # the variable that sets `timeout`, for the error message
    say: Callable[[str], None]
    end_if_orphaned: Callable[[], None]

    def until(self, what: str, outstanding: Callable[[], str | None]) -> None:
        """Poll `outstanding`, which describes what is still pending, until it returns nothing.

        A request that fails for a transient reason counts as pending.
        """
        start = time.monotonic()
        pause, last_status, printed_at = FIRST_POLL_INTERVAL, None, 0.0
        while status := _poll(outstanding):
            waited = time.monotonic() - start
            if waited >= self.timeout:
                raise WaitTimeout(f"Gave up waiting for {what} after {self.timeout:g} s ({self.variable}): {status}")
            if status != last_status or waited - printed_at >= PROGRESS_INTERVAL:
                self.say(f"  {int(waited) // 60}:{int(waited) % 60:02d} waiting for {what}: {status}")
                last_status, printed_at = status, waited
            time.sleep(min(pause, self.timeout - waited))
            pause = min(pause * 2, MAX_POLL_INTERVAL)
            self.end_if_orphaned()

    def retry(self, action: Callable[[], T]) -> T:
        """Repeat an action that is safe to repeat, through a short outage of the API."""
        results: list[T] = []
        self._for_retries().until("the API", lambda: results.append(action()))
        return results[0]

    def for_each(self, actions: Mapping[str, Callable[[], object]]) -> dict[str, MusterError]:
        """Run repeatable actions, one for each machine, so that none holds up another. Return the errors by key."""
        pending, errors = dict(actions), dict[str, MusterError]()

        def run_pending() -> str | None:
            for key, action in list(pending.items()):
                try:
                    action()
                    errors.pop(key, None)
                except MusterError as error:
                    errors[key] = error
                    if is_transient(error):
                        continue
                del pending[key]
            return next((str(errors[key]) for key in pending), None)

        with contextlib.suppress(WaitTimeout):
            self._for_retries().until("the API", run_pending)
        return errors

    def _for_retries(self) -> "Waiter":
        return (
            self
            if self.timeout <= RETRY_TIMEOUT
            else replace(self, timeout=RETRY_TIMEOUT, variable="the limit for retries")
        )


def _poll(outstanding: Callable[[], str | None]) -> str | None:
    try:
        return outstanding()
    except MusterError as error:
        if not is_transient(error):
            raise
        return str(error)


def raise_errors(errors: Mapping[str, MusterError], names: Mapping[str, str]) -> None:
    """Raise the errors of `Waiter.for_each` as one. `names` gives the machine's name for each key."""
    if errors:
        raise MusterError("\n".join(f"{names[key]}: {error}" for key, error in errors.items()))


def by_state(states: Mapping[str, str], most: int = 6) -> str:
    """Group names by state, as in `a and b (queued), c (taken)`."""
    names_by_state = defaultdict(list)
    for name, state in states.items():
        names_by_state[state].append(name)
    return ", ".join(f"{listed(names, most)} ({state})" for state, names in names_by_state.items())
