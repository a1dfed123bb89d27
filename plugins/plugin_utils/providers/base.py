"""What every source of nodes offers."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from ansible.inventory.manager import InventoryManager

from ...module_utils.common.errors import MusterError
from .request import ProvisionPlan, ProvisionRequest
from .waiting import Waiter

Resource = dict[str, Any]  # as a service gives it


@dataclass(frozen=True)
class Machine:
    name: str
    host: str | None = None
    port: int | None = None
    user: str | None = None
    instance_id: str | None = None  # outlives names and addresses, which rented nodes reuse
    host_keys: list[str] = field(default_factory=list)  # each a type and a key, as in known_hosts
    ssh_args: list[str] = field(default_factory=list)  # they come after the user's own
    unavailable: str | None = None  # why there is no way to log in, and what to do
    details: dict[str, Any] = field(default_factory=dict)  # becomes the host variable `muster_instance`
    variables: dict[str, Any] = field(default_factory=dict)  # host variables, where the user sets none


@dataclass(frozen=True)
class Listing:
    """Plain JSON throughout and free of credentials, since it is cached."""

    machines: list[Machine]
    cluster_id: str | None = None  # names the known_hosts file of machines that have an `instance_id`
    warnings: list[str] = field(default_factory=list)
    login: Machine | None = None  # through which jobs reach the machines

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        machines = [Machine(**machine) for machine in value["machines"]]
        return cls(**{**value, "machines": machines, "login": value["login"] and Machine(**value["login"])})


class Provider(ABC):
    """One `source` of the inventory plugin. Its failures are Refusals."""

    OPTIONS: ClassVar[tuple[str, ...]]  # those of the plugin's options that only some sources take
    CACHE_LISTING: ClassVar[bool] = False  # listing is slow enough to be worth a stale answer
    PROBE: ClassVar[bool] = True  # its machines take SSH
    NO_ANSWER: ClassVar[str] = "Check that the node is up, and that `ssh` reaches it from here."
    KEY_REFUSED: ClassVar[str] = (
        "Check `user`, and that your public key is on the node and your private key is in ssh-agent."
    )

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options

    @abstractmethod
    def listing(self, earlier: InventoryManager) -> Listing:
        """The cluster's machines, usable or not. `earlier` holds the hosts of the inventory sources before this one."""


class CloudProvider(Provider):
    """A source that provision.yml and teardown.yml can change. A cluster that is not there yet lists as empty."""

    SERVICE: ClassVar[str]  # for people: "SF Compute"
    WISHES: ClassVar[tuple[str, ...]] = ()  # the provision_* variables that it honours
    CACHE_LISTING = True

    def listing(self, earlier: InventoryManager) -> Listing:
        with known_shapes(self.SERVICE):
            return self.rented()

    @abstractmethod
    def rented(self) -> Listing: ...

    @abstractmethod
    def plan_provision(self, wish: ProvisionRequest, waiter: Waiter) -> ProvisionPlan:
        """Refuses here, before any step, whatever can be known to fail."""

    @abstractmethod
    def plan_teardown(self, waiter: Waiter) -> ProvisionPlan: ...


@contextlib.contextmanager
def known_shapes(service: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise MusterError(
            f"An answer from {service} is not of the form that Muster knows ({error!r}). Check api_url, upgrade "
            "Muster, or use the vendor's own tools and list the nodes with `source: hosts`."
        ) from None


def new_names(cluster: str, present: list[str], nodes: int) -> list[str]:
    """Names for the nodes that are lacking, with the lowest numbers that are free."""
    free = (name for number in range(nodes) if (name := f"{cluster}-{number}") not in present)
    return list(free)[: max(0, nodes - len(present))]
