"""Check the open-files limit and the size of /dev/shm, which matter only for GPU jobs."""

from __future__ import annotations

from ..probe.facts import UNLIMITED
from .model import CheckedNode, Cluster, Outcome, Verdict

OPEN_FILES_ENOUGH = 4096
SHARED_MEMORY_ENOUGH_GIB = 1
GIB = 1 << 30


def open_files(node: CheckedNode, cluster: Cluster) -> Outcome:
    limit = node.facts["limits"]["open_files"]
    enough = node.expected.get("open_files_limit", OPEN_FILES_ENOUGH)
    if limit == UNLIMITED or limit >= enough:
        return Outcome(Verdict.PASS, f"at least {enough} files may be open")
    return Outcome(
        Verdict.WARN,
        f"only {limit} files may be open, and NCCL and data loaders need many",
        "Put `* - nofile 65536` in /etc/security/limits.d/nofile.conf, or start the container with "
        "`--ulimit nofile=65536`.",
    )


def shared_memory(node: CheckedNode, cluster: Cluster) -> Outcome:
    size = node.facts["limits"]["shared_memory_bytes"]
    if size is None:
        return Outcome(Verdict.UNKNOWN, "/dev/shm cannot be read", "Mount a tmpfs there.")
    enough = node.expected.get("shm_size", SHARED_MEMORY_ENOUGH_GIB)
    if size == UNLIMITED or size >= enough * GIB:
        return Outcome(Verdict.PASS, f"/dev/shm holds at least {enough:g} GiB")
    return Outcome(
        Verdict.WARN,
        f"/dev/shm holds only {size >> 20} MiB, and NCCL and data loaders pass their data through it",
        "Start the container with `--shm-size=16g`, or run `mount -o remount,size=16G /dev/shm`.",
    )
