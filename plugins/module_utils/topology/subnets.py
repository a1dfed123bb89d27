"""Choose the subnet, and each node's interface and address, for traffic between nodes."""

from __future__ import annotations

import contextlib
import ipaddress
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Union

from ..common.errors import MusterError
from ..common.names import listed, natural_key
from ..probe.facts import Facts, Interface, Port
from .nccl_settings import Settings, matches
from .overrides import Address, HostOverrides

ETHERNET, IPOIB = 1, 32
MANY_RAILS = 4  # from this number on, RoCE adapters are a network of their own

# Tunnels such as WireGuard have their own link types. These interfaces look like Ethernet, so they are recognised by
# name or driver. A plain veth is not excluded, because it is the uplink of a node that is a container.
CONTAINER_OR_VPN = re.compile(
    r"docker|podman|nerdctl|cni|flannel|cali|cilium|weave|kube-|nodelocaldns|vxlan\.calico|antrea|ovn-|virbr|lx[cd]br"
    r"|incusbr|vboxnet|vmnet|tailscale|zt|wg|tun|tap|br-[0-9a-f]{12}$|veth[0-9a-f]{6,}$"
)

Network = Union[ipaddress.IPv4Network, ipaddress.IPv6Network]


@dataclass(frozen=True)
class NodeAddress:
    """An IP address of a node, with the properties of its interface."""

    interface: str
    address: Address
    network: Network
    kind: str = "ethernet"
    speed_mbps: int | None = None
    bridge: bool = False
    management: bool = False
    default_route: bool = False
    roce_rail: bool = False


LOOPBACK = NodeAddress("lo", ipaddress.ip_address("127.0.0.1"), ipaddress.ip_network("127.0.0.0/8"))


def choose_links(
    facts: dict[str, Facts], overrides: dict[str, HostOverrides], settings: dict[str, Settings]
) -> dict[str, NodeAddress]:
    """Choose one address for each node, among those of its NCCL_SOCKET_IFNAME if the nodes can meet there."""
    options = {name: _allowed_addresses(name, facts[name], overrides[name]) for name in facts}
    patterns = {
        name: settings[name]["NCCL_SOCKET_IFNAME"]["value"]
        for name in facts
        if "NCCL_SOCKET_IFNAME" in settings[name] and not overrides[name].names_network
    }
    preferred = {name: [link for link in options[name] if matches(patterns[name], link.interface)] for name in patterns}
    if preferred and all(preferred.values()):
        with contextlib.suppress(MusterError):
            return _choose(facts, options | preferred, overrides)
    return _choose(facts, options, overrides)


def _choose(
    facts: dict[str, Facts], options: dict[str, list[NodeAddress]], overrides: dict[str, HostOverrides]
) -> dict[str, NodeAddress]:
    """Prefer a subnet that all nodes share. Otherwise use the user's addresses, or those of the default routes."""
    subnets: dict[Network, dict[str, NodeAddress]] = defaultdict(dict)
    for name, links in options.items():
        for link in links:
            subnets[link.network].setdefault(name, link)
    shared = [links for links in subnets.values() if len(links) == len(facts) and not _address_conflict(links, facts)]
    if shared:
        return _best(shared, overrides)
    if all(override.fabric_interface or override.fabric_address for override in overrides.values()):
        return _routed(options, facts)
    if _one_machine(facts) and not any(options.values()):
        return dict.fromkeys(facts, LOOPBACK)
    gateways = {name: [link for link in links if link.default_route] for name, links in options.items()}
    with contextlib.suppress(MusterError):  # as on Google Cloud, where each address is a /32
        return _routed(gateways, facts)
    raise MusterError(_no_shared_subnet_message(options, subnets, facts))


def candidates(facts: Facts) -> list[NodeAddress]:
    """Return the addresses at which peers might reach this node."""
    return [
        link
        for interface in sorted(facts["interfaces"], key=lambda interface: natural_key(interface["name"]))
        if interface["up"] and _is_ethernet_or_ipoib(interface)
        for link in _links(interface, facts)
        if not link.address.is_loopback
    ]


def _is_ethernet_or_ipoib(interface: Interface) -> bool:
    if interface["link_type"] != ETHERNET:
        return interface["link_type"] == IPOIB
    return interface["driver_kind"] != "tun" and not CONTAINER_OR_VPN.match(interface["name"])


def _links(interface: Interface, facts: Facts) -> list[NodeAddress]:
    addresses = [ipaddress.ip_interface(text) for text in interface["addresses"]]
    carries_login = any(str(address.ip) == facts["login_address"] for address in addresses)
    roce = [device for device in facts["rdma"]["devices"] if any(map(_is_roce, device["ports"]))]
    is_rail = len(roce) >= MANY_RAILS and any(interface["name"] in device["interfaces"] for device in roce)
    return [
        NodeAddress(
            interface["name"],
            address.ip,
            address.network,
            kind="ipoib" if interface["link_type"] == IPOIB else "ethernet",
            speed_mbps=interface["speed_mbps"],
            bridge=interface["driver_kind"] == "bridge",
            management=interface["default_route"] or carries_login,
            default_route=interface["default_route"],
            roce_rail=is_rail and not (interface["default_route"] or carries_login),
        )
        for address in addresses
        if not address.ip.is_link_local
    ]


def _is_roce(port: Port) -> bool:
    return port["link_layer"] == "Ethernet"


def _allowed_addresses(name: str, facts: Facts, override: HostOverrides) -> list[NodeAddress]:
    """Return the node's candidate addresses that match the user's overrides, which may name any interface."""
    if override.fabric_interface is None and override.fabric_address is None:
        links = [link for link in candidates(facts) if override.fabric_kind in (None, link.kind)]
        return links or candidates(facts)
    interfaces = {interface["name"]: interface for interface in facts["interfaces"]}
    links = all_links = [link for interface in interfaces.values() for link in _links(interface, facts)]
    if override.fabric_interface is not None:
        links = [link for link in links if link.interface == override.fabric_interface]
        if not links:
            problem = (
                "which has no address but link-local ones"
                if override.fabric_interface in interfaces
                else "which it lacks"
            )
            raise MusterError(
                f"{name}: fabric_interface is {override.fabric_interface}, {problem}. It has {_describe(all_links)}. "
                "Names can differ between nodes: set the variable per host, or leave it out."
            )
    if (address := override.fabric_address) is not None:
        if address.is_loopback and address.version == 4 and any(link.address.is_loopback for link in links):
            return [NodeAddress("lo", address, LOOPBACK.network)]  # Linux answers at all of 127.0.0.0/8
        links = [link for link in links if link.address == address]
        if not links:
            problem = "link-local" if address.is_link_local else f"not on {override.fabric_interface or 'this node'}"
            raise MusterError(
                f"{name}: fabric_address is {address}, which is {problem}. The node has {_describe(all_links)}. "
                "Set one of those, or leave the variable out."
            )
    if not interfaces[links[0].interface]["up"]:
        raise MusterError(
            f"{name}: {links[0].interface} is down. Bring it up, or choose another with fabric_interface."
        )
    return links


def _one_machine(facts: dict[str, Facts]) -> bool:
    return len({node_facts["network_stack"] or name for name, node_facts in facts.items()}) == 1


def _address_conflict(links: dict[str, NodeAddress], facts: dict[str, Facts]) -> str | None:
    """Return why the nodes cannot use these addresses, or None. With bridges or NAT, two machines can share one."""
    if not _one_machine(facts):
        for name, link in links.items():
            if link.address.is_loopback:
                return f"{name} would be at {link.address}, where other machines cannot reach it"
    node_by_address: dict[Address, str] = {}
    for name, link in links.items():
        other = node_by_address.setdefault(link.address, name)
        if other != name and not _one_machine({name: facts[name], other: facts[other]}):
            return f"{other} and {name} both have the address {link.address}"
    return None


def _best(shared: list[dict[str, NodeAddress]], overrides: dict[str, HostOverrides]) -> dict[str, NodeAddress]:
    speeds_known = all(link.speed_mbps for links in shared for link in links.values())

    def order(links: dict[str, NodeAddress]) -> tuple[object, ...]:
        network = next(iter(links.values())).network
        return (
            any(link.kind != "ipoib" for link in links.values()),
            # Under --limit, a few nodes may share a subnet that the whole cluster does not.
            any(str(link.address) != overrides[name].inventory_address for name, link in links.items()),
            any(link.roce_rail for link in links.values()),  # a provider may pass only RDMA there
            any(link.bridge for link in links.values()),
            -min(link.speed_mbps or 0 for link in links.values()) if speeds_known else 0,
            any(link.management for link in links.values()),
            network.version,  # NCCL and gloo take an interface's IPv4 address when it has both
            not network.is_private,
            network,
        )

    return min(shared, key=order)


def _routed(options: dict[str, list[NodeAddress]], facts: dict[str, Facts]) -> dict[str, NodeAddress]:
    """Use these addresses although they are in different subnets, assuming that routers connect them."""
    problem: str | None = "some have only IPv4 and others only IPv6"
    for version in (4, 6):
        links = {name: link for name in options for link in reversed(options[name]) if link.address.version == version}
        if len(links) == len(options) and not (problem := _address_conflict(links, facts)):
            return links
    raise MusterError(
        f"The nodes cannot reach each other at the fabric_interface or fabric_address that you set: {problem}. "
        "Set these variables per host, or leave them out."
    )


def _no_shared_subnet_message(
    options: dict[str, list[NodeAddress]], subnets: dict[Network, dict[str, NodeAddress]], facts: dict[str, Facts]
) -> str:
    widest = max(subnets.values(), key=len, default={})
    outside = [name for name in options if name not in widest]
    lines = [
        "The nodes share no subnet." if outside else f"The nodes share no subnet: {_address_conflict(widest, facts)}."
    ]
    lines += [f"{name} has {_describe(options[name])}." for name in [*list(widest)[:1], *outside[:4]]]
    if len(outside) > 4:
        lines.append(f"Also outside the first node's subnet: {listed(outside[4:])}.")
    lines.append(
        "Bring up the missing link, leave those nodes out with --limit or, if routers join the subnets, "
        "set fabric_interface for every node."
    )
    return " ".join(lines)


def _describe(links: list[NodeAddress]) -> str:
    return (
        listed(f"{link.address}/{link.network.prefixlen} on {link.interface}" for link in links) or "no usable address"
    )
