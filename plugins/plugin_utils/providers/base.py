"""Base classes of the providers, and the types that they return."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from ansible.inventory.manager import InventoryManager

from ...module_utils.common.names import listed
from .request import ProvisionPlan, ProvisionRequest, TeardownPlan
from .waiting import Waiter

Resource = dict[str, Any]  # a JSON object from a provider's API


@dataclass(frozen=True)
class Machine:
    name: str
    host: str | None = None
    port: int | None = None
    user: str | None = None
    instance_id: str | None = None  # stable, unlike names and addresses, which cloud providers reuse
    host_keys: list[str] = field(default_factory=list)  # "type key", as in known_hosts
    ssh_args: list[str] = field(default_factory=list)  # appended to the user's arguments
    unavailable: str | None = None  # why SSH is not possible yet, and what to do
    details: dict[str, Any] = field(default_factory=dict)  # becomes the host variable `muster_instance`
    variables: dict[str, Any] = field(default_factory=dict)  # host variables; the user's values override them


@dataclass(frozen=True)
class Listing:
    """A provider's list of machines. It is cached, so it holds only JSON values and no credentials."""

    machines: list[Machine]
    cluster_id: str | None = None  # names the known_hosts file of machines that have an `instance_id`
    warnings: list[str] = field(default_factory=list)
    login: Machine | None = None  # the Slurm login node

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        machines = [Machine(**machine) for machine in value["machines"]]
        return cls(**{**value, "machines": machines, "login": value["login"] and Machine(**value["login"])})


class Provider(ABC):
    """One `source` of the inventory plugin. Its methods raise MusterError on failure."""

    OPTIONS: ClassVar[tuple[str, ...]]  # the source-specific plugin options that it accepts
    CACHE_LISTING: ClassVar[bool] = False  # true if listing is slow enough to be worth caching
    PROBE: ClassVar[bool] = True  # true if its machines accept SSH logins
    UNREACHABLE_ADVICE: ClassVar[str] = "Check that the node is up, and that `ssh` reaches it from here."
    LOGIN_REFUSED_ADVICE: ClassVar[str] = (
        "Check `user`, and that your public key is on the node and your private key is in ssh-agent."
    )

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options

    @abstractmethod
    def listing(self, existing_inventory: InventoryManager) -> Listing:
        """List all of the cluster's machines. `existing_inventory` holds the hosts of the sources read so far."""


class CloudProvider(Provider):
    """A provider that provision.yml and teardown.yml can change. A cluster that does not exist lists as empty."""

    SERVICE: ClassVar[str]  # the name in messages, such as "SF Compute"
    VARIABLES: ClassVar[tuple[str, ...]] = ()  # the provision_* variables that it supports
    CACHE_LISTING = True

    def listing(self, existing_inventory: InventoryManager) -> Listing:
        return self.list_cluster()

    @abstractmethod
    def list_cluster(self) -> Listing:
        """List the machines. Unlike `listing`, this can be called from a play."""

    @abstractmethod
    def plan_provision(self, request: ProvisionRequest, waiter: Waiter) -> ProvisionPlan:
        """Plan the steps without changing anything. Raise here for any failure that can be foreseen."""

    @abstractmethod
    def plan_teardown(self, waiter: Waiter) -> TeardownPlan: ...


def what_exists(clusters: list[Resource]) -> str:
    """Return the sentence that follows "There is no such cluster", from which a user can see a misspelt name."""
    return f"It has {listed((cluster['name'] for cluster in clusters), 20) or 'none at all'}."


def is_node_name(name: str, cluster: str) -> bool:
    """Return whether `new_names` could have given this name."""
    return bool(re.fullmatch(rf"{re.escape(cluster)}-[0-9]+", name))


def new_names(cluster: str, present: list[str], nodes: int) -> list[str]:
    """Name the nodes that must be created, using the lowest free numbers."""
    free = (name for number in range(nodes) if (name := f"{cluster}-{number}") not in present)
    return list(free)[: max(0, nodes - len(present))]
