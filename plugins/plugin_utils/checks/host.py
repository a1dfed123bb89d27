"""Checks of the limits that GPU jobs run into. A job on CPUs gets by with any system's defaults."""

from ...module_utils.probe.facts import UNLIMITED
from .model import Cluster, Outcome, Subject

OPEN_FILES_ENOUGH = 4096
SHARED_MEMORY_ENOUGH = 1 << 30


def open_files(subject: Subject, cluster: Cluster) -> Outcome | None:
    limit = subject.facts["limits"]["open_files"]
    if not subject.node.gpu_count:
        return None
    if limit == UNLIMITED or limit >= OPEN_FILES_ENOUGH:
        return Outcome("pass", f"at least {OPEN_FILES_ENOUGH} files may be open")
    return Outcome(
        "warn",
        f"only {limit} files may be open, and NCCL and data loaders need many",
        "Put `* - nofile 65536` in /etc/security/limits.d/nofile.conf, or start the container with "
        "`--ulimit nofile=65536`.",
    )


def shared_memory(subject: Subject, cluster: Cluster) -> Outcome | None:
    size = subject.facts["limits"]["shared_memory_bytes"]
    if not subject.node.gpu_count:
        return None
    if size is None:
        return Outcome("unknown", "/dev/shm cannot be read", "Mount a tmpfs there.")
    if size == UNLIMITED or size >= SHARED_MEMORY_ENOUGH:
        return Outcome("pass", "/dev/shm holds at least 1 GiB")
    return Outcome(
        "warn",
        f"/dev/shm holds only {size >> 20} MiB, and NCCL and data loaders pass their data through it",
        "Start the container with `--shm-size=16g`, or run `mount -o remount,size=16G /dev/shm`.",
    )
