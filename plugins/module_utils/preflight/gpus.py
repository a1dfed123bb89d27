"""Check that the GPUs are present, working and idle."""

from __future__ import annotations

import os

from ..common.names import counted, listed
from ..probe.facts import Gpu, GpuProcess
from .model import CheckedNode, Cluster, Outcome, Verdict

# The MPS server holds a CUDA context for its clients and runs no work itself.
HARMLESS_PROCESSES = {"nvidia-cuda-mps-server"}
# An idle GPU uses under 1% of its memory. A container sees the memory of other containers, but not their processes.
BUSY_SHARE = 0.25

ON_CPUS = "To train on CPUs, set gpu_count to 0."


def driver(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    gpus = node.facts["gpus"]
    if wants_no_gpus(node):
        return None
    if error := gpus["error"]:
        if "version mismatch" in error:
            advice = "The driver was upgraded while its old kernel module was loaded: reboot the node."
        else:
            advice = "Look for Xid lines in `dmesg` and reboot the node. If that fails, have it replaced."
        return Outcome(Verdict.FAIL, f"the NVIDIA driver is not working: {error}", f"{advice} {ON_CPUS}")
    if count := gpus["without_driver"]:
        detail = f"{counted(count, 'NVIDIA GPU')} on the PCI bus, but no nvidia-smi on the PATH"
        return Outcome(Verdict.WARN, detail, f"Install the NVIDIA driver. {ON_CPUS}")
    return Outcome(Verdict.PASS, f"driver {gpus['devices'][0]['driver']}") if gpus["devices"] else None


def count(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    if wants_no_gpus(node) or node.facts["gpus"]["error"]:
        return None
    present = {gpu["index"] for gpu in node.facts["gpus"]["devices"]}
    summary = f"the node has {counted(len(present), 'NVIDIA GPU')}"
    # With no NVIDIA GPU at all, the user may mean other accelerators, so only warn.
    shortfall: Verdict = Verdict.FAIL if present else Verdict.WARN
    if node.gpu_indices is not None:
        if absent := [index for index in node.gpu_indices if index not in present]:
            advice = "Correct launch_gpus. Indices start at 0."
            return Outcome(shortfall, f"the job asks for GPU {listed(absent)}, but {summary}", advice)
    elif node.placement.gpu_count > len(present):
        advice = "Compare with `nvidia-smi -L`, and correct gpu_count or have the node repaired."
        return Outcome(shortfall, f"gpu_count is {node.placement.gpu_count}, but {summary}", advice)
    elif "gpu_count" not in node.placement.overridden and len(present) < (
        most_common := cluster.most_common(_present) or 0
    ):
        advice = "If it should have as many, look for Xid 79 in `dmesg`. If not, set gpu_count for this host."
        return Outcome(Verdict.WARN, f"{summary}; peers have {most_common}", advice)
    return Outcome(Verdict.PASS, summary) if present else None


def busy(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    gpus = node.facts["gpus"]["devices"]
    wanted = range(node.placement.gpu_count) if node.gpu_indices is None else node.gpu_indices
    gpus = [gpu for gpu in gpus if gpu["index"] in wanted]
    if not gpus:
        return None
    if held := [f"GPU {gpu['index']} is held by {holders}" for gpu in gpus if (holders := _holders(gpu))]:
        return Outcome(
            Verdict.FAIL,
            listed(held, 4),
            f"End those processes ({cluster.stop_command} ends a run of Muster's), choose other GPUs with launch_gpus, "
            "or share them with launch_allow_busy_gpus=true.",
        )
    if full := [f"GPU {gpu['index']} has {gpu['memory_used_mib']} MiB in use" for gpu in gpus if _is_full(gpu)]:
        advice = "Look for its holder with `fuser -v /dev/nvidia*`, or in other containers."
        return Outcome(Verdict.WARN, f"{listed(full, 4)}, by no process that this login can see", advice)
    if any(gpu["processes"] is None for gpu in gpus):
        return Outcome(Verdict.UNKNOWN, "nvidia-smi did not list processes", "Run nvidia-smi on the node.")
    return Outcome(Verdict.PASS, f"{counted(len(gpus), 'GPU')} free")


def wants_no_gpus(node: CheckedNode) -> bool:
    return node.gpu_indices == [] or ("gpu_count" in node.placement.overridden and node.placement.gpu_count == 0)


def holders_of(gpu: Gpu) -> list[GpuProcess]:
    return [
        process for process in gpu["processes"] or () if os.path.basename(process["name"]) not in HARMLESS_PROCESSES
    ]


def _present(node: CheckedNode) -> int | None:
    return len(node.facts["gpus"]["devices"]) or None


def _holders(gpu: Gpu) -> str:
    return listed((f"{process['name']} (pid {process['pid'] or 'hidden'})" for process in holders_of(gpu)), 2)


def _is_full(gpu: Gpu) -> bool:
    return bool(gpu["memory_mib"] and (gpu["memory_used_mib"] or 0) > BUSY_SHARE * gpu["memory_mib"])
