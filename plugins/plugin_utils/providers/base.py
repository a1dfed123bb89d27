"""What every source of nodes offers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from ansible.inventory.manager import InventoryManager


@dataclass(frozen=True)
class Machine:
    name: str
    host: str | None = None
    port: int | None = None
    user: str | None = None
    instance_id: str | None = None  # outlives names and addresses, which rented nodes reuse
    host_keys: list[str] = field(default_factory=list)  # each a type and a key, as in known_hosts
    unavailable: str | None = None  # why there is no way to log in, and what to do
    details: dict[str, Any] = field(default_factory=dict)  # becomes the host variable `muster_instance`


@dataclass(frozen=True)
class Listing:
    """Plain JSON throughout and free of credentials, since it is cached."""

    machines: list[Machine]
    cluster_id: str | None = None  # names the known_hosts file of machines that have an `instance_id`
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        return cls(**{**value, "machines": [Machine(**machine) for machine in value["machines"]]})


class Provider(ABC):
    """One `source` of the inventory plugin. Its failures are Refusals."""

    OPTIONS: ClassVar[tuple[str, ...]]  # those of the plugin's options that only some sources take
    CACHE_LISTING: ClassVar[bool] = False  # listing is slow enough to be worth a stale answer
    NO_ANSWER: ClassVar[str] = "Check that the node is up, and that `ssh` reaches it from here."

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options

    @abstractmethod
    def listing(self, earlier: InventoryManager) -> Listing:
        """The cluster's machines, usable or not. `earlier` holds the hosts of the inventory sources before this one."""
