"""Print a provisioning plan and apply its steps."""

from collections.abc import Callable

from ..providers.request import ProvisionPlan
from ..providers.waiting import Waiter


def show(plan: ProvisionPlan, say: Callable[[str], None]) -> None:
    steps = [f"  {number}. {step.text}" for number, step in enumerate(plan.steps, 1)]
    say("\n".join([*plan.notes, *(["To do:", *steps] if steps else ["There is nothing to change."])]))


def apply_plan(plan: ProvisionPlan, waiter: Waiter) -> None:
    for number, step in enumerate(plan.steps, 1):
        waiter.end_if_orphaned()  # stop buying if ansible-playbook was killed
        waiter.say(f"[{number}/{len(plan.steps)}] {step.text}")
        step.run()
    plan.wait_until_done()
