"""Parse the `resources` of a dstack task or fleet."""

import math
import re
from dataclasses import dataclass
from typing import Any

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed

VENDORS = {"nvidia", "amd", "intel", "google", "tpu", "tenstorrent", "tt"}
ARCHITECTURES = {"x86", "arm"}
GIGABYTES = {"": 1, "mb": 1 / 1024, "gb": 1, "tb": 1024}

_KEYS = {"gpu", "cpu", "memory", "shm_size", "disk"}
_GPU_KEYS = {"name", "vendor", "count", "memory", "total_memory", "compute_capability"}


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
    cpu_architecture: str | None = None
    memory: Range = Range()


def read_resources(value: Any) -> tuple[Hardware, list[str]]:
    """Returns the requirements, and the keys that were written, such as `resources.disk` and `resources.gpu.name`."""
    resources = mapping(value, "`resources`")
    gpu, cpu = _gpu_fields(resources.get("gpu")), _cpu_fields(resources.get("cpu"))
    check_keys(resources, _KEYS, "resources.")
    check_keys(gpu, _GPU_KEYS, "resources.gpu.")
    check_keys(cpu, {"arch", "count"}, "resources.cpu.")
    architecture = str(cpu["arch"]).lower() if "arch" in cpu else None
    if architecture not in (None, *ARCHITECTURES):
        raise MusterError(f"`cpu` has the architecture {cpu['arch']!r}. It can be x86 or arm.")
    hardware = Hardware(
        gpu_names=tuple(name.lower() for name in names(gpu.get("name"))),
        gpu_vendor=str(gpu["vendor"]).lower() if "vendor" in gpu else None,
        gpus=read_range(gpu.get("count", "1.." if "gpu" in resources else None), "gpu"),
        gpu_memory=read_range(gpu.get("memory"), "gpu"),
        cpus=read_range(cpu.get("count"), "cpu"),
        cpu_architecture=architecture,
        memory=read_range(resources.get("memory"), "memory"),
    )
    return hardware, [*(f"resources.{key}" for key in resources), *(f"resources.gpu.{key}" for key in gpu)]


def check_keys(written: dict[str, Any], known: set[str], prefix: str = "") -> None:
    if unknown := [f"`{prefix}{key}`" for key in written if key not in known]:
        raise MusterError(f"Muster cannot honour {listed(unknown)}. Check the spelling, or remove it.")


def _gpu_fields(value: Any) -> dict[str, Any]:
    """The parts of a spec such as `A100:80GB:8` may come in any order."""
    if value is None or isinstance(value, dict):
        return mapping(value, "`gpu`")
    fields: dict[str, str] = {}
    for part in str(value).replace(" ", "").lower().split(":"):
        if part[:1].isalpha():
            kind = "vendor" if part in VENDORS else "name"
        else:
            kind = "memory" if re.search("[a-z]", part) else "count"
        if not part or kind in fields:
            raise MusterError(f"`gpu` is {value!r}. Write a name, a memory size and a count, as in A100:80GB:8.")
        fields[kind] = part
    return fields


def _cpu_fields(value: Any) -> dict[str, Any]:
    if value is None or isinstance(value, dict):
        fields = mapping(value, "`cpu`")
        return {"count": fields} if fields.keys() & {"min", "max"} else fields
    parts = str(value).replace(" ", "").split(":")
    fields = {"arch" if part[:1].isalpha() else "count": part for part in parts}
    if len(fields) < len(parts):
        raise MusterError(f"`cpu` is {value!r}. Write an architecture and a count, as in x86:16..")
    return fields


def read_range(value: Any, key: str) -> Range:
    if value is None:
        return Range()
    text = str(value)
    if isinstance(value, dict) and value.keys() <= {"min", "max"}:
        text = "..".join("" if value.get(end) is None else str(value[end]) for end in ("min", "max"))
    low, dots, high = text.replace(" ", "").lower().partition("..")
    amounts = [re.fullmatch(r"(?:([0-9]{1,9}(?:\.[0-9]+)?)([mgt]b|))?", end) for end in (low, high if dots else low)]
    ends = [float(amount[1]) * GIGABYTES[amount[2]] if amount[1] else None for amount in amounts if amount]
    if len(ends) < 2 or ends == [None, None] or (ends[0] or 0) > (math.inf if ends[1] is None else ends[1]):
        raise MusterError(f"`{key}` has {value!r}, which is not an amount or a range such as 2, 80GB or 2..8.")
    return Range(ends[0] or 0, math.inf if ends[1] is None else ends[1])


def mapping(value: Any, what: str) -> dict[str, Any]:
    """The keys that have values. As in dstack, `null` is the same as leaving a key out."""
    if not isinstance(value, dict | None):
        raise MusterError(f"{what} must have keys and values, but it is {value!r}.")
    return {str(key): item for key, item in (value or {}).items() if item is not None}


def names(value: Any) -> list[str]:
    items = value if isinstance(value, list) else str(value or "").split(",")
    return [name for item in items if (name := str(item).strip())]
