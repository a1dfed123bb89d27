"""Checks that the GPUs are there, working and free."""

import os

from ...module_utils.probe.facts import Gpu, GpuProcess
from ..text.names import counted, listed
from .model import CheckedNode, Cluster, Outcome, Verdict

# It holds a context on behalf of others and runs nothing itself.
HARMLESS_PROCESSES = {"nvidia-cuda-mps-server"}
# An idle GPU uses under 1% of its memory. A container sees the memory of other containers, but not their processes.
BUSY_SHARE = 0.25

ON_CPUS = "To train on CPUs, set gpu_count to 0."


def driver(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    gpus = subject.facts["gpus"]
    if wants_none(subject):
        return None
    if error := gpus["error"]:
        if "version mismatch" in error:
            cure = "The driver was upgraded while its old kernel module was loaded: reboot the node."
        else:
            cure = "Look for Xid lines in `dmesg` and reboot the node. If that fails, have it replaced."
        return Outcome("fail", f"the NVIDIA driver is not working: {error}", f"{cure} {ON_CPUS}")
    if count := gpus["without_driver"]:
        detail = f"{counted(count, 'NVIDIA GPU')} on the PCI bus, but no nvidia-smi on the PATH"
        return Outcome("warn", detail, f"Install the NVIDIA driver. {ON_CPUS}")
    return Outcome("pass", f"driver {gpus['devices'][0]['driver']}") if gpus["devices"] else None


def count(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    if wants_none(subject) or subject.facts["gpus"]["error"]:
        return None
    present = {gpu["index"] for gpu in subject.facts["gpus"]["devices"]}
    found = f"the node has {counted(len(present), 'NVIDIA GPU')}"
    # Where there are none at all, the user may mean accelerators that nvidia-smi does not know.
    shortfall: Verdict = "fail" if present else "warn"
    if subject.gpu_indices is not None:
        if absent := [index for index in subject.gpu_indices if index not in present]:
            advice = "Correct launch_gpus. Indices start at 0."
            return Outcome(shortfall, f"the job asks for GPU {listed(absent)}, but {found}", advice)
    elif subject.placement.gpu_count > len(present):
        advice = "Compare with `nvidia-smi -L`, and correct gpu_count or have the node repaired."
        return Outcome(shortfall, f"gpu_count is {subject.placement.gpu_count}, but {found}", advice)
    elif "gpu_count" not in subject.placement.overridden and len(present) < (usual := cluster.usual(_present) or 0):
        advice = "If it should have as many, look for Xid 79 in `dmesg`. If not, set gpu_count for this host."
        return Outcome("warn", f"{found}; peers have {usual}", advice)
    return Outcome("pass", found) if present else None


def busy(subject: CheckedNode, cluster: Cluster) -> Outcome | None:
    gpus = subject.facts["gpus"]["devices"]
    wanted = range(subject.placement.gpu_count) if subject.gpu_indices is None else subject.gpu_indices
    gpus = [gpu for gpu in gpus if gpu["index"] in wanted]
    if not gpus:
        return None
    if held := [f"GPU {gpu['index']} is held by {holders}" for gpu in gpus if (holders := _holders(gpu))]:
        return Outcome(
            "fail",
            listed(held, 4),
            "End those processes (stop.yml ends a run of Muster's), choose other GPUs with launch_gpus, "
            "or share them with launch_allow_busy_gpus=true.",
        )
    if full := [f"GPU {gpu['index']} has {gpu['memory_used_mib']} MiB in use" for gpu in gpus if _is_full(gpu)]:
        advice = "Look for its holder with `fuser -v /dev/nvidia*`, or in other containers."
        return Outcome("warn", f"{listed(full, 4)}, by no process that this login can see", advice)
    if any(gpu["processes"] is None for gpu in gpus):
        return Outcome("unknown", "nvidia-smi did not list processes", "Run nvidia-smi on the node.")
    return Outcome("pass", f"{counted(len(gpus), 'GPU')} free")


def wants_none(subject: CheckedNode) -> bool:
    return subject.gpu_indices == [] or (
        "gpu_count" in subject.placement.overridden and subject.placement.gpu_count == 0
    )


def holders_of(gpu: Gpu) -> list[GpuProcess]:
    return [own for own in gpu["processes"] or () if os.path.basename(own["name"]) not in HARMLESS_PROCESSES]


def _present(subject: CheckedNode) -> int | None:
    return len(subject.facts["gpus"]["devices"]) or None


def _holders(gpu: Gpu) -> str:
    return listed((f"{own['name']} (pid {own['pid'] or 'hidden'})" for own in holders_of(gpu)), 2)


def _is_full(gpu: Gpu) -> bool:
    return bool(gpu["memory_mib"] and (gpu["memory_used_mib"] or 0) > BUSY_SHARE * gpu["memory_mib"])
