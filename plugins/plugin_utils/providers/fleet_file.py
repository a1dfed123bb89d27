"""Parse a dstack fleet file as a request for Crusoe VMs."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...module_utils.common.errors import MusterError
from ..config.dstack_files import read_dstack_file
from ..text.names import listed

SUPPORTED_KEYS = {"type", "nodes", "placement", "backends", "regions", "instance_types", "resources", "spot_policy"}
# These only affect dstack's scheduler, so ignoring them gives the same VMs.
IGNORED_KEYS = {"name", "blocks", "idle_duration", "retry", "tags", "resources.shm_size"}
VENDORS = {"nvidia", "amd"}
GIGABYTES = {"": 1, "mb": 1 / 1024, "gb": 1, "tb": 1024}

KUBERNETES = (
    "A Kubernetes fleet rents nothing: it picks nodes of a pool that is already there, and runs jobs in pods, where "
    "Muster needs machines that it can log in to. Use a fleet with `backends: [crusoe]`, or list nodes that take SSH "
    "logins with `source: hosts`."
)


@dataclass(frozen=True)
class Range:
    minimum: float = 0
    maximum: float = math.inf

    def contains(self, value: float | None) -> bool:
        return self == Range() or (value is not None and self.minimum <= value <= self.maximum)


@dataclass(frozen=True)
class Hardware:
    """Hardware requirements for one node. Memory is in GB, and names are in lower case."""

    gpu_names: tuple[str, ...] = ()
    gpu_vendor: str | None = None
    gpus: Range = Range()
    gpu_memory: Range = Range()
    cpus: Range = Range()
    memory: Range = Range()


@dataclass(frozen=True)
class Fleet:
    nodes: int = 0  # how many to create immediately
    types: list[str] = field(default_factory=list)
    locations: list[str] = field(default_factory=list)
    hardware: Hardware = Hardware()
    ignored: list[str] = field(default_factory=list)


def read_fleet(path: Path) -> Fleet:
    try:
        return _fleet(read_dstack_file(path, "fleet"))
    except MusterError as error:
        raise MusterError(f"provision_fleet {path}: {error}") from None


def _fleet(keys: dict[str, Any]) -> Fleet:
    backends = [name.lower() for name in _names(keys.get("backends"))] or ["crusoe"]
    if "crusoe" not in backends:
        raise MusterError(
            KUBERNETES
            if "kubernetes" in backends
            else f"Muster makes fleets on Crusoe alone, not on {listed(backends)}. Make this one with `dstack apply`, "
            "and list it with `source: dstack`."
        )
    if "ssh_config" in keys:
        raise MusterError(
            "The hosts of an SSH fleet are already there. List them with `source: hosts` or `source: dstack`."
        )
    if "max_price" in keys:
        raise MusterError(
            "Crusoe's API gives no prices, so `max_price` cannot be enforced. Check the price, and remove it."
        )
    if keys.get("spot_policy", "auto") not in ("auto", "on-demand"):
        raise MusterError("Muster makes on-demand VMs only. Remove `spot_policy`.")
    resources = _mapping(keys.get("resources", {}), "`resources`")
    extra = [
        *(keys.keys() - SUPPORTED_KEYS),
        *(f"resources.{key}" for key in resources.keys() - {"gpu", "cpu", "memory"}),
    ]
    if unknown := sorted(set(extra) - IGNORED_KEYS):
        raise MusterError(
            f"Muster cannot honour {listed(f'`{key}`' for key in unknown)}. Check the spelling, or remove it."
        )
    nodes = keys.get("nodes", 0)
    if isinstance(nodes, dict):
        nodes = nodes.get("target", nodes.get("min", 0))
    if (count := _range(nodes, "nodes").minimum) % 1:
        raise MusterError(f"`nodes` is {nodes!r}, but it must be a whole number.")
    types, locations = _names(keys.get("instance_types")), _names(keys.get("regions"))
    return Fleet(
        nodes=int(count), types=types, locations=locations, hardware=_hardware(resources), ignored=sorted(extra)
    )


def _hardware(resources: dict[str, Any]) -> Hardware:
    written = resources.get("gpu", {})
    gpu = _mapping(written, "`gpu`") if isinstance(written, dict) else _gpu_parts(str(written))
    if unknown := sorted(gpu.keys() - {"name", "vendor", "count", "memory"}):
        raise MusterError(f"Muster cannot honour {listed(f'`gpu.{key}`' for key in unknown)}. Name the GPU instead.")
    return Hardware(
        gpu_names=tuple(name.lower() for name in _names(gpu.get("name"))),
        gpu_vendor=str(gpu["vendor"]).lower() if "vendor" in gpu else None,
        gpus=_range(gpu.get("count"), "gpu"),
        gpu_memory=_range(gpu.get("memory"), "gpu"),
        cpus=_range(resources.get("cpu"), "cpu"),
        memory=_range(resources.get("memory"), "memory"),
    )


def _gpu_parts(text: str) -> dict[str, str]:
    """Parse a GPU spec such as `A100:80GB:8`, whose parts may come in any order."""
    parts: dict[str, str] = {}
    for part in text.replace(" ", "").lower().split(":"):
        if part[:1].isalpha():
            kind = "vendor" if part in VENDORS else "name"
        else:
            kind = "memory" if re.search("[a-z]", part) else "count"
        if not part or kind in parts:
            raise MusterError(f"`gpu` is {text!r}. Write a name, a memory size and a count, as in A100:80GB:8.")
        parts[kind] = part
    return parts


def _range(value: Any, key: str) -> Range:
    if value is None:
        return Range()
    if isinstance(value, dict) and value.keys() <= {"min", "max"}:
        value = f"{value.get('min') or ''}..{value.get('max') or ''}"
    low, dots, high = str(value).replace(" ", "").lower().partition("..")
    amounts = [re.fullmatch(r"(?:([0-9]{1,9}(?:\.[0-9]+)?)([mgt]b|))?", end) for end in (low, high if dots else low)]
    ends = [float(amount[1]) * GIGABYTES[amount[2]] if amount[1] else None for amount in amounts if amount]
    if len(ends) < 2 or ends == [None, None] or (ends[0] or 0) > (math.inf if ends[1] is None else ends[1]):
        raise MusterError(f"`{key}` has {value!r}, which is not an amount or a range such as 2, 80GB or 2..8.")
    return Range(ends[0] or 0, math.inf if ends[1] is None else ends[1])


def _mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise MusterError(f"{what} must have keys and values, but it is {value!r}.")
    return {str(key): item for key, item in value.items() if item is not None}


def _names(value: Any) -> list[str]:
    items = value if isinstance(value, list) else str(value or "").split(",")
    return [name for item in items if (name := str(item).strip())]
