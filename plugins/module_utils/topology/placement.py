"""Place the nodes of a job: assign ranks, and choose NCCL_SOCKET_IFNAME and NCCL_IB_HCA for each node."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from ..common.errors import MusterError
from ..common.names import natural_key
from ..probe.facts import Facts
from .overrides import PARSERS, PROBED, HostOverrides, read_overrides, set_by_user
from .rails import choose_nccl_ib_hca, find_rails
from .subnets import LOOPBACK, choose_links

# The host variables that `place_nodes` reads.
HOST_VARIABLES = (*PARSERS, PROBED)


@dataclass(frozen=True)
class NodePlacement:
    """The rank, network address, GPU count and RDMA ports that one node uses in a job."""

    name: str
    node_rank: int
    fabric_interface: str
    fabric_address: str
    fabric_kind: str
    gpu_count: int
    ib_devices: list[str]
    ib_ports: list[str]  # the value of NCCL_IB_HCA, from `choose_nccl_ib_hca`
    overridden: tuple[str, ...] = ()  # the variables that the user set

    @property
    def network_environment(self) -> dict[str, str]:
        """Return the NCCL and gloo variables. A leading = means exact match; otherwise mlx5_1 also matches mlx5_10."""
        return {
            "NCCL_SOCKET_IFNAME": f"={self.fabric_interface}",
            "NCCL_SOCKET_FAMILY": "AF_INET6" if ":" in self.fabric_address else "AF_INET",
            **({"NCCL_IB_HCA": f"={','.join(self.ib_ports)}"} if self.ib_ports else {}),
            "GLOO_SOCKET_IFNAME": self.fabric_interface,
        }


def place_nodes(
    facts: dict[str, Facts], given: dict[str, dict[str, Any]], *, need_network: bool = True
) -> list[NodePlacement]:
    """Return the nodes' placements in rank order. Ranks are consecutive from 0.

    `given` holds each host's variables. The user's values win, and the inventory plugin's are recomputed because they
    may be stale. If the nodes share no network, raise, or use loopback when `need_network` is false.
    """
    overrides = {name: read_overrides(name, given.get(name, {})) for name in sorted(facts, key=natural_key)}
    facts = {name: facts[name] for name in overrides}
    try:
        links = choose_links(facts, overrides)
    except MusterError:
        if need_network:
            raise
        links = dict.fromkeys(facts, LOOPBACK)
    rails = find_rails(facts)
    keys = rank_keys(overrides)
    nodes = []
    for rank, name in enumerate(sorted(overrides, key=keys.__getitem__)):
        override, link = overrides[name], links[name]
        ports = choose_nccl_ib_hca(facts[name], rails[name], override.ib_devices)
        nodes.append(
            NodePlacement(
                name=name,
                node_rank=rank,
                fabric_interface=link.interface,
                fabric_address=str(link.address),
                fabric_kind=override.fabric_kind or link.kind,
                gpu_count=len(facts[name]["gpus"]["devices"]) if override.gpu_count is None else override.gpu_count,
                ib_devices=list(dict.fromkeys(port.partition(":")[0] for port in ports)),
                ib_ports=ports,
                overridden=tuple(set_by_user(given.get(name, {}))),
            )
        )
    return nodes


def rank_keys(overrides: dict[str, HostOverrides]) -> dict[str, int]:
    """Return each node's sort key: its `node_rank` if set, or else the next free number in natural name order."""
    taken = {override.node_rank for override in overrides.values()}
    free = (number for number in itertools.count() if number not in taken)
    ranks = {name: overrides[name].node_rank for name in sorted(overrides, key=natural_key)}
    return {name: next(free) if rank is None else rank for name, rank in ranks.items()}
