"""Check free disk space, NUMA balancing and clock skew."""

import statistics

from ...module_utils.common.names import listed
from ...module_utils.common.units import duration
from ...module_utils.preflight.host import GIB
from ...module_utils.preflight.model import CheckedNode, Cluster, Outcome, Verdict
from ..ansible_ext.front_end import command_name

NEARLY_FULL = GIB


def disk_space(node: CheckedNode, cluster: Cluster) -> Outcome:
    disks = node.deep["disks"]
    if unwritable := [disk["path"] for disk in disks if not disk["writable"]]:
        advice = "Look for disk errors in `dmesg` and at `df -i`, or move muster_home and muster_scratch."
        return Outcome(Verdict.FAIL, f"the disk of {listed(unwritable)} is read-only or has no inode left", advice)
    enough = node.expected["disk_space"]
    if low := [disk for disk in disks if disk["free_bytes"] < enough * GIB]:
        return Outcome(
            Verdict.FAIL if any(disk["free_bytes"] < NEARLY_FULL for disk in low) else Verdict.WARN,
            listed(f"only {disk['free_bytes'] / GIB:.1f} GiB is free for {disk['path']}" for disk in low),
            f"Free some with {command_name('clean')}, or put muster_home and muster_scratch on a larger disk.",
        )
    return Outcome(Verdict.PASS, f"at least {enough:g} GiB is free")


def numa_balancing(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    if node.facts["gpus"]["vendor"] != "amd" or node.deep["numa_balancing"] is None:
        return None
    if node.deep["numa_balancing"]:
        detail = "automatic NUMA balancing is on, which slows AMD's GPUs and can stall them"
        return Outcome(Verdict.WARN, detail, "Run `sysctl kernel.numa_balancing=0`.")
    return Outcome(Verdict.PASS, "automatic NUMA balancing is off")


def clock_skew(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """Compare the node's clock with its peers'. A slow call can hide a small skew, but cannot cause a false warning."""
    if len(cluster.nodes) < 2:
        return None
    (low, high), (median_low, median_high) = _offset(node), cluster.cached(_median_offset)
    ahead, behind = low - median_high, median_low - high
    if (skew := max(ahead, behind)) > node.expected["clock_skew"]:
        return Outcome(
            Verdict.WARN,
            f"the clock is at least {duration(skew)} {'ahead of' if ahead > behind else 'behind'} its peers'",
            "Start chrony or systemd-timesyncd. Skew puts logs out of order, and breaks TLS and Slurm's munge.",
        )
    return Outcome(
        Verdict.PASS, f"the clock is within {duration(max(high - median_low, median_high - low, 1))} of its peers'"
    )


def _offset(node: CheckedNode) -> tuple[float, float]:
    """Return the lower and upper bound of the node's clock offset from the controller."""
    (sent, answered), (began, ended) = node.health_data.call_times, node.deep["clock"]
    return ended - answered, began - sent


def _median_offset(cluster: Cluster) -> tuple[float, float]:
    """Return the median bounds. The controller's clock is included, to break the tie between two nodes."""
    lows, highs = zip((0.0, 0.0), *map(_offset, cluster.nodes), strict=True)
    return statistics.median_low(lows), statistics.median_high(highs)
