"""Types for a provisioning request, and for the plan that a provider makes from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal

from ..config.dstack_resources import Hardware


@dataclass(frozen=True)
class ProvisionRequest:
    nodes: int
    duration: int
    max_price: Decimal | None = None
    types: list[str] = field(default_factory=list)  # acceptable instance types
    locations: list[str] = field(default_factory=list)
    hardware: Hardware = field(default_factory=Hardware)
    image: str | None = None
    disk_size: int = 0  # GiB
    check_capacity: bool = True
    key_files: list[str] = field(default_factory=list)
    login: str | None = None  # the user's `ansible_user`
    has_own_address: Callable[[str], bool] = lambda name: False  # whether the user has set a node's `ansible_host`
    notes: list[str] = field(default_factory=list)  # notes about settings that have no effect


@dataclass(frozen=True)
class Step:
    text: str  # an imperative sentence, shown before the confirmation
    run: Callable[[], object]


@dataclass
class ProvisionPlan:
    """The steps that bring the cluster to the requested state. Creating a plan changes nothing.

    No state is kept on the controller. After an interruption, the next run plans whatever is left.
    """

    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # shown before the steps, such as the price
    warnings: list[str] = field(default_factory=list)  # shown before the confirmation, and again after a teardown
    final_notes: list[str] = field(default_factory=list)  # shown at the end
    nodes: list[str] = field(default_factory=list)  # the hosts that should accept SSH afterwards
    # For an API that cannot refuse a duplicate. A controller applies plans with the same lock name one at a time.
    lock_name: str | None = None
    check_before_start: Callable[[], None] = lambda: None  # raises if the plan is out of date after the confirmation
    wait_until_done: Callable[[], None] = lambda: None  # waits for the provider; called even if there are no steps

    def add(self, text: str, run: Callable[[], object]) -> None:
        self.steps.append(Step(text, run))


@dataclass
class TeardownPlan(ProvisionPlan):
    """Each step is tried, even after one has failed. What exists afterwards decides whether the teardown succeeded."""

    # Reads the service again, and returns a sentence for each thing that should be gone and is not.
    leftovers: Callable[[], list[str]] = list
