"""Types for the data that health.yml collects about one node."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypedDict

from ..probe.deep.facts import Deep
from ..probe.facts import Facts


class PortRecord(TypedDict):
    counters: dict[str, int]
    cable: str | None
    in_use: bool  # an active port of the compute fabric


class NodeHistory(TypedDict):
    """What a report saves about a node, for comparison by the next report."""

    boot_id: str | None
    time: float
    ports: dict[str, PortRecord]


@dataclass(frozen=True)
class HealthOptions:
    """The health_* variables of one node, and what its muster_env changes."""

    checks: frozenset[str]
    required: frozenset[str]  # checks that the user named; they are reported even if they do not apply
    expected: dict[str, Any]  # thresholds and expectations, by check
    xids: dict[int, str]
    job_env: dict[str, str]  # NCCL's variables in muster_env


@dataclass(frozen=True)
class NodeHealthData:
    facts: Facts
    deep: Deep
    given: dict[str, Any]  # the topology variables that `place_nodes` reads
    options: HealthOptions
    call_times: tuple[float, float]  # the controller's time before and after the call
    address: str | None = None  # the address that its neighbours tried
    neighbours: dict[str, str | None] = field(default_factory=dict)  # connection error by peer, or None
    earlier: NodeHistory | None = None  # None after a reboot, which resets the counters
    network_error: str | None = None  # why the nodes have no network in common
