"""Each node's place in a job: its rank, its address and its devices."""

import itertools
from dataclasses import dataclass
from typing import Any

from ...module_utils.common.errors import MusterError
from ...module_utils.probe.facts import Facts
from ..text.names import natural_key
from .overrides import PROBED, READERS, HostOverrides, read_overrides, set_by_user
from .rails import find_rails, is_active, named_ports, port_name
from .subnets import LOOPBACK, choose_links

# All that `place_nodes` needs of a host's variables.
HOST_VARIABLES = (*READERS, PROBED)


@dataclass(frozen=True)
class NodePlacement:
    name: str
    node_rank: int
    fabric_interface: str
    fabric_address: str
    fabric_kind: str
    gpu_count: int
    ib_devices: list[str]
    ib_ports: list[str]  # as NCCL_IB_HCA spells them
    overridden: tuple[str, ...] = ()  # the variables that the user set

    @property
    def network_environment(self) -> dict[str, str]:
        """A leading = makes NCCL match whole names; without it, mlx5_1 takes in mlx5_10."""
        return {
            "NCCL_SOCKET_IFNAME": f"={self.fabric_interface}",
            "NCCL_SOCKET_FAMILY": "AF_INET6" if ":" in self.fabric_address else "AF_INET",
            **({"NCCL_IB_HCA": f"={','.join(self.ib_ports)}"} if self.ib_ports else {}),
            "GLOO_SOCKET_IFNAME": self.fabric_interface,
        }


def place_nodes(
    facts: dict[str, Facts], given: dict[str, dict[str, Any]], *, need_network: bool = True
) -> list[NodePlacement]:
    """The nodes in order of rank, which is dense from 0.

    What the user set in `given` wins. What the inventory plugin put there may be stale, so it is worked out again.
    Without `need_network`, nodes that cannot meet are placed on loopback rather than refused.
    """
    stated = {name: read_overrides(name, given.get(name, {})) for name in sorted(facts, key=natural_key)}
    facts = {name: facts[name] for name in stated}
    try:
        links = choose_links(facts, stated)
    except MusterError:
        if need_network:
            raise
        links = dict.fromkeys(facts, LOOPBACK)
    rails = find_rails(facts)
    keys = rank_keys(stated)
    nodes = []
    for rank, name in enumerate(sorted(stated, key=keys.__getitem__)):
        own, link = stated[name], links[name]
        if own.ib_devices is None:
            ports = [port_name(rail.port) for rail in rails[name] if is_active(rail.port)]
        else:
            ports = named_ports(facts[name], own.ib_devices)
        nodes.append(
            NodePlacement(
                name=name,
                node_rank=rank,
                fabric_interface=link.interface,
                fabric_address=str(link.address),
                fabric_kind=own.fabric_kind or link.kind,
                gpu_count=len(facts[name]["gpus"]["devices"]) if own.gpu_count is None else own.gpu_count,
                ib_devices=list(dict.fromkeys(port.partition(":")[0] for port in ports)),
                ib_ports=ports,
                overridden=tuple(set_by_user(given.get(name, {}))),
            )
        )
    return nodes


def rank_keys(stated: dict[str, HostOverrides]) -> dict[str, int]:
    """The user's `node_rank` where there is one. The other nodes take the free numbers in natural order."""
    taken = {own.node_rank for own in stated.values()}
    free = (number for number in itertools.count() if number not in taken)
    ranks = {name: stated[name].node_rank for name in sorted(stated, key=natural_key)}
    return {name: next(free) if rank is None else rank for name, rank in ranks.items()}
