"""Showing a plan and carrying it out."""

from collections.abc import Callable

from ..providers.request import ProvisionPlan
from ..providers.waiting import Waiter


def show(plan: ProvisionPlan, say: Callable[[str], None]) -> None:
    steps = [f"  {number}. {step.text}" for number, step in enumerate(plan.steps, 1)]
    say("\n".join([*plan.notes, *(["To do:", *steps] if steps else ["There is nothing to change."])]))


def carry_out(plan: ProvisionPlan, waiter: Waiter) -> None:
    for number, step in enumerate(plan.steps, 1):
        waiter.end_if_orphaned()  # nothing more is bought for a controller that was killed
        waiter.say(f"[{number}/{len(plan.steps)}] {step.text}")
        step.run()
    plan.settle()
