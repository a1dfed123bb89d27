"""Parse and validate the topology variables that a user sets on a host, such as ib_devices."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Union

from ..common.errors import MusterError
from ..common.names import split_names

# The inventory plugin copies its computed values here, so that a play can tell them from the user's.
PROBED = "muster_probed"

Address = Union[ipaddress.IPv4Address, ipaddress.IPv6Address]


@dataclass(frozen=True)
class HostOverrides:
    node_rank: int | None = None
    fabric_interface: str | None = None
    fabric_address: Address | None = None
    fabric_kind: str | None = None
    gpu_count: int | None = None
    ib_devices: list[str] | None = None  # each `device` or `device:port`
    inventory_address: str | None = None  # the inventory plugin's choice, made for the whole cluster

    @property
    def names_network(self) -> bool:
        return bool(self.fabric_interface or self.fabric_address or self.fabric_kind)


def set_by_user(variables: Mapping[str, Any]) -> dict[str, Any]:
    probed = variables.get(PROBED) or {}
    return {
        name: variables[name]
        for name in PARSERS
        if variables.get(name) not in (None, "") and variables[name] != probed.get(name)
    }


def read_overrides(node: str, variables: Mapping[str, Any]) -> HostOverrides:
    values = {}
    for name, value in set_by_user(variables).items():
        parse, wanted = PARSERS[name]
        try:
            values[name] = parse(value)
        except ValueError:
            raise MusterError(f"{node}: {name} is {value!r}, but it must be {wanted}.") from None
    return HostOverrides(**values, inventory_address=(variables.get(PROBED) or {}).get("fabric_address"))


def _matching(pattern: str, value: Any) -> str:
    if not isinstance(value, (str, int, float)) or not re.fullmatch(pattern, text := str(value).strip()):
        raise ValueError(value)
    return text


def _count(value: Any) -> int:
    return int(_matching(r"[0-9]{1,6}(\.0)?", value).removesuffix(".0"))


def _address(value: Any) -> Address:
    bare = str(value).strip().partition("/")[0].strip("[]")
    return ipaddress.ip_address(bare.partition("%")[0])


def _devices(value: Any) -> list[str]:
    items = value if isinstance(value, (list, tuple)) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError(value)
    words = split_names(",".join(items).strip().removeprefix("="))  # accept a value copied from NCCL_IB_HCA
    return list(dict.fromkeys(_matching(r"[\w.-]+(:[0-9]+)?", word) for word in words))


PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "node_rank": (_count, "a whole number from 0 up"),
    "fabric_interface": (lambda value: _matching(r"[^\s,/]+", value), "the name of one interface, such as ib0"),
    "fabric_address": (_address, "an IPv4 or IPv6 address, not a name"),
    "fabric_kind": (lambda value: _matching("ipoib|ethernet", str(value).lower()), "ipoib or ethernet"),
    "gpu_count": (_count, "a whole number from 0 up"),
    "ib_devices": (_devices, "a list of RDMA devices to use, such as [mlx5_0, mlx5_1]"),
}
