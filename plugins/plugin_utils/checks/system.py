"""Checks of the node's disks and clock."""

import statistics

from ..text.names import listed
from ..text.units import duration
from .host import GIB
from .model import CheckedNode, Cluster, Outcome

NEARLY_FULL = GIB


def disk_space(subject: CheckedNode, cluster: Cluster) -> Outcome:
    disks = subject.deep["disks"]
    if stuck := [disk["path"] for disk in disks if not disk["writable"]]:
        advice = "Look for disk errors in `dmesg` and at `df -i`, or move muster_home and muster_scratch."
        return Outcome("fail", f"the disk of {listed(stuck)} is read-only or has no inode left", advice)
    enough = subject.wanted["disk_space"]
    if low := [disk for disk in disks if disk["free_bytes"] < enough * GIB]:
        return Outcome(
            "fail" if any(disk["free_bytes"] < NEARLY_FULL for disk in low) else "warn",
            listed(f"only {disk['free_bytes'] / GIB:.1f} GiB is free for {disk['path']}" for disk in low),
            "Free some with clean.yml, or put muster_home and muster_scratch on a larger disk.",
        )
    return Outcome("pass", f"at least {enough:g} GiB is free")


def clock_skew(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    """A slow call widens the bounds on a node's clock, so it can hide a small skew but never invent one."""
    if len(cluster.nodes) < 2:
        return None
    (low, high), (usual_low, usual_high) = _offset(subject), cluster.once(_usual_offset)
    ahead, behind = low - usual_high, usual_low - high
    if (skew := max(ahead, behind)) > subject.wanted["clock_skew"]:
        return Outcome(
            "warn",
            f"the clock is at least {duration(skew)} {'ahead of' if ahead > behind else 'behind'} its peers'",
            "Start chrony or systemd-timesyncd. Skew muddles the order of logs, and breaks TLS and Slurm's munge.",
        )
    return Outcome("pass", f"the clock is within {duration(max(high - usual_low, usual_high - low, 1))} of its peers'")


def _offset(subject: CheckedNode) -> tuple[float, float]:
    """The least and the most by which the node's clock can be ahead of the controller's."""
    (sent, answered), (began, ended) = subject.health_data.asked, subject.deep["clock"]
    return ended - answered, began - sent


def _usual_offset(cluster: Cluster) -> tuple[float, float]:
    """The controller has one vote, which decides between two nodes."""
    lows, highs = zip((0.0, 0.0), *map(_offset, cluster.nodes), strict=True)
    return statistics.median_low(lows), statistics.median_high(highs)
