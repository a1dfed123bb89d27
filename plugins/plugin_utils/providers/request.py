"""What the user asks a provider for, and what the provider would do about it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal

from .fleet_file import Hardware


@dataclass(frozen=True)
class ProvisionRequest:
    nodes: int
    duration: int
    max_price: Decimal | None = None
    types: list[str] = field(default_factory=list)  # any one of them will do
    locations: list[str] = field(default_factory=list)
    hardware: Hardware = field(default_factory=Hardware)
    image: str | None = None
    key_files: list[str] = field(default_factory=list)
    login: str | None = None  # an `ansible_user` of the user's
    remarks: list[str] = field(default_factory=list)  # on what was asked for and has no effect


@dataclass(frozen=True)
class Step:
    text: str  # an imperative, as the user reads it before agreeing
    run: Callable[[], object]


@dataclass
class ProvisionPlan:
    """The difference between what the service has and what is wanted. Making it changes nothing.

    Nothing is kept on the controller. A run that was cut off is finished by the plan of the next one.
    """

    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # shown first: the price, or that there is none
    closing: list[str] = field(default_factory=list)  # shown last
    nodes: list[str] = field(default_factory=list)  # the hosts that will take logins afterwards
    settle: Callable[[], None] = lambda: None  # waits for the service after the steps, and also where there are none

    def add(self, text: str, run: Callable[[], object]) -> None:
        self.steps.append(Step(text, run))
