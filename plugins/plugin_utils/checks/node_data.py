"""All that health.yml knows of one node."""

from dataclasses import dataclass, field
from typing import Any, TypedDict

from ...module_utils.probe.deep.facts import Deep
from ...module_utils.probe.facts import Facts


class PortRecord(TypedDict):
    counters: dict[str, int]
    cable: str | None
    in_use: bool  # an active port of the compute fabric


class NodeHistory(TypedDict):
    """What one report keeps of a node for the next."""

    boot_id: str | None
    time: float
    ports: dict[str, PortRecord]


@dataclass(frozen=True)
class HealthOptions:
    """What the user asks of one node's checks."""

    checks: frozenset[str]
    insisted: frozenset[str]  # named one by one, so not to be passed over in silence
    wanted: dict[str, Any]  # thresholds and expectations, by check
    xids: dict[int, str]


@dataclass(frozen=True)
class NodeHealthData:
    facts: Facts
    deep: Deep
    given: dict[str, Any]  # the host variables that place a node
    options: HealthOptions
    asked: tuple[float, float]  # the controller's time before and after the call
    address: str | None = None  # where its neighbours looked for it
    neighbours: dict[str, str | None] = field(default_factory=dict)  # why each did not answer it, or None
    earlier: NodeHistory | None = None  # only if the node has not restarted since, which resets its counters
    unplaced: str | None = None  # why the nodes have no network in common
