"""Print a provisioning plan and apply its steps."""

import contextlib
import fcntl
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

from ansible import constants

from ...module_utils.common.errors import MusterError
from ..providers.request import ProvisionPlan, TeardownPlan
from ..providers.waiting import Waiter


def show(plan: ProvisionPlan, say: Callable[[str], None]) -> None:
    steps = [f"  {number}. {step.text}" for number, step in enumerate(plan.steps, 1)]
    say("\n".join([*plan.notes, *(["To do:", *steps] if steps else ["There is nothing to change."])]))


def apply_plan(plan: ProvisionPlan, waiter: Waiter) -> None:
    if plan.steps:
        with _locked(plan.lock_name, waiter):
            plan.check_before_start()
            for run in _announced(plan, waiter):
                run()
    plan.wait_until_done()


def apply_teardown(plan: TeardownPlan, waiter: Waiter) -> None:
    """Try every step, then read back what exists. Raise unless that shows the cluster to be gone."""
    errors = []

    def attempt(run: Callable[[], object]) -> None:
        try:
            run()
        except MusterError as error:
            errors.append(str(error))
            waiter.say(f"  Going on after an error: {error}")

    for run in _announced(plan, waiter):
        attempt(run)
    attempt(plan.wait_until_done)
    try:
        leftovers = waiter.retry(plan.leftovers)
    except MusterError as error:
        leftovers = [f"What is left could not be read, so the nodes may still be running: {error}"]
    if leftovers:
        raise MusterError("\n".join(["The teardown is not complete.", *leftovers, *errors]))


def _announced(plan: ProvisionPlan, waiter: Waiter) -> Iterator[Callable[[], object]]:
    for number, step in enumerate(plan.steps, 1):
        waiter.end_if_orphaned()  # stop buying if ansible-playbook was killed
        waiter.say(f"[{number}/{len(plan.steps)}] {step.text}")
        yield step.run


@contextlib.contextmanager
def _locked(name: str | None, waiter: Waiter) -> Iterator[None]:
    """Hold a lock that ends with the process. A home that is read-only or has no locks is no reason to fail."""

    def held_by_another() -> str | None:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return "it is changing the same cluster"
        return None

    with contextlib.ExitStack() as stack:
        if name:
            path = Path(constants.ANSIBLE_HOME, "muster", "locks", hashlib.sha256(name.encode()).hexdigest()[:32])
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                handle = stack.enter_context(path.open("a"))
                waiter.until("another run on this machine", held_by_another)
        yield
