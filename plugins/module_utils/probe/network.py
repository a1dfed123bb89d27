"""List network interfaces and addresses over netlink. No file has the IPv4 addresses, and slim images lack `ip`."""

from __future__ import annotations

import os
import socket
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import kernel
from .facts import Interface

# From linux/netlink.h, rtnetlink.h, if_link.h, if_addr.h and if.h.
HEADER = struct.Struct("=IHHII")
LINK, ADDRESS, ROUTE = struct.Struct("=BxHiII"), struct.Struct("=BBBBI"), struct.Struct("=BBBBBBBBI")
RTM_GETLINK, RTM_GETADDR, RTM_GETROUTE = 18, 22, 26
NLMSG_ERROR, NLMSG_DONE, DUMP_REQUEST = 2, 3, 0x301
IFLA_IFNAME, IFLA_LINKINFO, IFLA_INFO_KIND = 3, 18, 1
IFA_ADDRESS, IFA_LOCAL = 1, 2
IFA_F_SECONDARY, IFA_F_DADFAILED, IFA_F_DEPRECATED = 0x01, 0x08, 0x20
RTA_OIF, RTA_PRIORITY, RT_TABLE_MAIN, RTN_UNICAST = 4, 6, 254, 1
UP_AND_RUNNING = 0x41


def interfaces() -> list[Interface]:
    addresses, gateways = _addresses(), _default_routes()
    result: list[Interface] = []
    for (__, link_type, index, flags, __), attributes in _dump(RTM_GETLINK, LINK):
        name = _string(attributes[IFLA_IFNAME])
        folder = Path("/sys/class/net", name)
        kind = _attributes(attributes.get(IFLA_LINKINFO, b"")).get(IFLA_INFO_KIND)
        result.append(
            {
                "name": name,
                "link_type": kernel.number(folder / "type") or link_type,
                "driver_kind": _string(kind) if kind else None,
                "up": flags & UP_AND_RUNNING == UP_AND_RUNNING,
                "mtu": kernel.number(folder / "mtu"),
                "speed_mbps": kernel.number(folder / "speed"),
                "default_route": index in gateways,
                "addresses": addresses[index],
            }
        )
    return result


def network_stack() -> str | None:
    boot = kernel.text(Path("/proc/sys/kernel/random/boot_id"))
    try:
        return boot and f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return None


def login_address() -> str | None:
    fields = os.environ.get("SSH_CONNECTION", "").split()
    return fields[2] if len(fields) == 4 else None


def _addresses() -> dict[int, list[str]]:
    """Return the addresses by interface index, with primary ones before secondary and deprecated ones."""
    result = defaultdict(list)
    rows = sorted(_dump(RTM_GETADDR, ADDRESS), key=lambda row: row[0][2] & (IFA_F_SECONDARY | IFA_F_DEPRECATED))
    for (family, prefix, flags, __, index), attributes in rows:
        if family in (socket.AF_INET, socket.AF_INET6) and not flags & IFA_F_DADFAILED:
            # On a point-to-point link IFA_ADDRESS is the far end.
            packed = attributes.get(IFA_LOCAL) or attributes[IFA_ADDRESS]
            result[index].append(f"{socket.inet_ntop(family, packed)}/{prefix}")
    return result


def _default_routes() -> set[int]:
    """Return the interface index of the preferred default route of each address family."""
    routes = defaultdict(list)
    for (family, prefix, __, __, table, __, __, kind, __), attributes in _dump(RTM_GETROUTE, ROUTE):
        if prefix == 0 and table == RT_TABLE_MAIN and kind == RTN_UNICAST and RTA_OIF in attributes:
            routes[family].append(struct.unpack("=II", attributes.get(RTA_PRIORITY, bytes(4)) + attributes[RTA_OIF]))
    return {min(choices)[1] for choices in routes.values()}


def _dump(request: int, layout: struct.Struct) -> Iterator[tuple[tuple[Any, ...], dict[int, bytes]]]:
    """Dump a netlink table, yielding each row's fixed fields and attributes."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as channel:
        channel.settimeout(10)
        channel.send(HEADER.pack(HEADER.size + layout.size, request, DUMP_REQUEST, 1, 0) + bytes(layout.size))
        while True:
            data = channel.recv(1 << 17)
            while data:
                length, kind = HEADER.unpack_from(data)[:2]
                body, data = data[HEADER.size : length], data[_aligned(length) :]
                if kind == NLMSG_DONE:
                    return
                if kind == NLMSG_ERROR:
                    code = -struct.unpack_from("=i", body)[0]
                    raise OSError(code, f"The kernel would not list the network's state: {os.strerror(code)}")
                yield layout.unpack_from(body), _attributes(body[layout.size :])


def _attributes(data: bytes) -> dict[int, bytes]:
    result = {}
    while len(data) >= 4:
        length, kind = struct.unpack_from("=HH", data)
        result[kind & 0x3FFF] = data[4:length]  # the top bits are flags
        data = data[_aligned(max(length, 4)) :]
    return result


def _aligned(length: int) -> int:
    return (length + 3) & ~3


def _string(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace")
