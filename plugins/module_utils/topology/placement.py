"""Place the nodes of a job: assign ranks, and choose NCCL_SOCKET_IFNAME and NCCL_IB_HCA for each node."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..common.errors import MusterError
from ..common.names import natural_key
from ..probe.facts import Facts
from .fabric import FabricChoice, choose_fabrics
from .nccl_settings import JOB, Settings, matches, settings_of
from .overrides import PARSERS, PROBED, HostOverrides, read_overrides, set_by_user
from .subnets import LOOPBACK, NodeAddress, choose_links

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
    gpu_vendor: str | None
    fabric: FabricChoice
    settings: Settings  # NCCL's, from the job and the site
    socket_environment: dict[str, str]
    overridden: tuple[str, ...] = ()  # the variables that the user set

    @property
    def ib_ports(self) -> list[str]:
        return self.fabric.ports

    @property
    def ib_devices(self) -> list[str]:
        return list(dict.fromkeys(port.partition(":")[0] for port in self.ib_ports))

    @property
    def expects_rdma(self) -> bool:
        """Whether plain TCP to other nodes would be a fault. Google's TCPXO is a fast network without RDMA devices."""
        has_tcpxo = "NCCL_FASTRAK_IFNAME" in self.settings and not self.fabric.is_off
        return has_tcpxo or (bool(self.ib_ports) and self.fabric.is_certain)

    @property
    def site_settings(self) -> Settings:
        return {name: setting for name, setting in self.settings.items() if setting["source"] != JOB}

    @property
    def network_environment(self) -> dict[str, str]:
        """Return the variables to export: the site's that a job would not inherit, and Muster's own."""
        site = {name: setting["value"] for name, setting in self.settings.items() if not setting["inherited"]}
        return {**site, **self.socket_environment, **self.fabric.environment}


def place_nodes(
    facts: dict[str, Facts],
    given: dict[str, dict[str, Any]],
    job_env: Mapping[str, Mapping[str, str]] | None = None,
    *,
    need_network: bool = True,
) -> list[NodePlacement]:
    """Return the nodes' placements in rank order. Ranks are consecutive from 0.

    `given` holds each host's variables. The user's values win, and the inventory plugin's are recomputed because they
    may be stale. `job_env` holds the environment that the user gives the job on each host. If the nodes share no
    network, raise, or use loopback when `need_network` is false.
    """
    overrides = {name: read_overrides(name, given.get(name, {})) for name in sorted(facts, key=natural_key)}
    facts = {name: facts[name] for name in overrides}
    settings = {name: settings_of(facts[name], (job_env or {}).get(name, {})) for name in facts}
    fabrics = choose_fabrics(facts, {name: override.ib_devices for name, override in overrides.items()}, settings)
    try:
        links = choose_links(facts, overrides, settings)
    except MusterError:
        if need_network:
            raise
        links = dict.fromkeys(facts, LOOPBACK)
    keys = rank_keys(overrides)
    nodes = []
    for rank, name in enumerate(sorted(overrides, key=keys.__getitem__)):
        override, link = overrides[name], links[name]
        nodes.append(
            NodePlacement(
                name=name,
                node_rank=rank,
                fabric_interface=link.interface,
                fabric_address=str(link.address),
                fabric_kind=override.fabric_kind or link.kind,
                gpu_count=len(facts[name]["gpus"]["devices"]) if override.gpu_count is None else override.gpu_count,
                gpu_vendor=facts[name]["gpus"]["vendor"],
                fabric=fabrics[name],
                settings=settings[name],
                socket_environment=_socket_environment(facts[name], link, override, settings[name]),
                overridden=tuple(set_by_user(given.get(name, {}))),
            )
        )
    return nodes


def _socket_environment(facts: Facts, link: NodeAddress, override: HostOverrides, settings: Settings) -> dict[str, str]:
    """Give NCCL and gloo the chosen interface, unless the site names one that the node has and the user names none."""
    nccl = {
        "NCCL_SOCKET_IFNAME": f"={link.interface}",
        "NCCL_SOCKET_FAMILY": "AF_INET6" if link.address.version == 6 else "AF_INET",
    }
    gloo = {"GLOO_SOCKET_IFNAME": link.interface}
    site = {name: setting["value"] for name, setting in settings.items() if not override.names_network}
    present = [interface["name"] for interface in facts["interfaces"] if interface["up"] and interface["addresses"]]
    if "NCCL_SOCKET_FAMILY" in site:
        del nccl["NCCL_SOCKET_FAMILY"]
    if "NCCL_SOCKET_IFNAME" in site and any(matches(site["NCCL_SOCKET_IFNAME"], name) for name in present):
        nccl = {}
    has_gloo = set(site.get("GLOO_SOCKET_IFNAME", "").split(",")) <= set(present)
    return nccl if has_gloo else nccl | gloo


def rank_keys(overrides: dict[str, HostOverrides]) -> dict[str, int]:
    """Return each node's sort key: its `node_rank` if set, or else the next free number in natural name order."""
    taken = {override.node_rank for override in overrides.values()}
    free = (number for number in itertools.count() if number not in taken)
    ranks = {name: overrides[name].node_rank for name in sorted(overrides, key=natural_key)}
    return {name: next(free) if rank is None else rank for name, rank in ranks.items()}
