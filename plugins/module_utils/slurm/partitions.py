"""Parse sinfo's list of partitions and their nodes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TypedDict

from ..common.errors import MusterError

# Text, since the layout of --json changes with each release. The reason comes last, as it may hold anything.
SINFO = ("sinfo", "--noheader", "--Node", "--format=%P|%N|%o|%T|%c|%m|%G|%l|%E")

_UNUSABLE = re.compile(r"down(?<!powered_down)(?<!powering_down)|drain|fail|future|inval|maint|unknown|\*")


class SlurmNode(TypedDict):
    name: str
    address: str
    state: str
    usable: bool
    reason: str | None  # an administrator's, for a node that is out of service
    cpus: int
    memory_mb: int
    gpus: int


class Partition(TypedDict):
    name: str
    default: bool
    time_limit: int | None  # in seconds
    machines: list[SlurmNode]


def read_partitions(text: str) -> list[Partition]:
    found: dict[str, Partition] = {}
    for line in text.splitlines():
        fields = line.strip().split("|", 8)
        if len(fields) < 9 or not fields[4].isdecimal():  # a login banner, or a partition without nodes
            continue
        label, name, address, state, cpus, memory, gres, limit, reason = fields
        empty: Partition = {
            "name": label.rstrip("*"),
            "default": label.endswith("*"),
            "time_limit": _seconds(limit),
            "machines": [],
        }
        found.setdefault(label, empty)["machines"].append(
            {
                "name": name,
                "address": address,
                "state": state,
                "usable": not _UNUSABLE.search(state),
                "reason": None if reason == "none" else reason,
                "cpus": int(cpus),
                "memory_mb": int(memory),
                "gpus": sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]*:)*(\d+)(?=$|[,(])", gres))),
            }
        )
    return list(found.values())


class CpuCount(TypedDict):
    cores: int  # that jobs may use
    threads: int  # the CPUs that Slurm counts in each


def cpu_count(node: Mapping[str, str]) -> CpuCount:
    """From scontrol's fields. sinfo also counts the cores that the site keeps for the system."""
    total, threads = int(node["CPUTot"]), int(node["ThreadsPerCore"])
    if total < int(node["Sockets"]) * int(node["CoresPerSocket"]) * threads:  # the site counts cores as CPUs
        threads = 1
    usable = int(node.get("CPUEfctv") or total - int(node.get("CoreSpecCount", 0)) * threads)
    return {"cores": usable // threads, "threads": threads}


def choose(partitions: list[Partition], name: str | None) -> Partition:
    for partition in partitions:
        if partition["name"] == name or (name is None and partition["default"]):
            return partition
    fault = f"no partition {name}" if name else "no default partition, so name one"
    raise MusterError(f"Slurm has {fault}. It has: {', '.join(each['name'] for each in partitions) or 'none'}.")


def _seconds(limit: str) -> int | None:
    parts = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", limit)
    return parts and sum(int(part or 0) * unit for part, unit in zip(parts.groups(), (86400, 3600, 60, 1)))
