"""List the preflight checks, which need only the quick probe, and run a list of checks on a node."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from . import fabric, gpus, host, rdma
from .model import Check, CheckedNode, Cluster, Finding

CHECKS = (
    Check("ib_selection", fabric.selection, rdma=True, nccl_only=True),
    Check("ib_device_count", rdma.devices, rdma=True),
    Check("ib_port_state", rdma.port_state, rdma=True),
    Check("ib_link_rate", rdma.link_rate, rdma=True, stops_launch=False),
    # A job may bring its own library or plugin. If it does not, launch_require_rdma stops it.
    Check("ib_verbs_library", rdma.verbs_library, rdma=True, stops_launch=False, nccl_only=True),
    Check("efa_plugin", fabric.efa_plugin, rdma=True, stops_launch=False, nccl_only=True),
    Check("roce_address", fabric.roce_address, rdma=True, nccl_only=True),
    Check("ib_device_files", rdma.device_files, rdma=True, nccl_only=True),
    Check("ipoib_address", rdma.ipoib_address, rdma=True),
    Check("memlock_limit", rdma.memlock, rdma=True, nccl_only=True),
    Check("gpu_driver", gpus.driver),
    Check("gpu_count", gpus.count),
    Check("gpu_busy", gpus.busy),
    Check("gpu_partitions", gpus.partitions),
    Check("gpu_direct", gpus.direct, nccl_only=True),
    Check("open_files_limit", host.open_files, nccl_only=True),
    Check("shm_size", host.shared_memory, nccl_only=True),
)


def run_checks(node: CheckedNode, cluster: Cluster, checks: Sequence[Check]) -> Iterator[tuple[Check, Finding]]:
    """Yield the finding of each check that applies to this node."""
    for check in checks:
        if outcome := check.function(node, cluster):
            yield check, outcome.of(check.name)
