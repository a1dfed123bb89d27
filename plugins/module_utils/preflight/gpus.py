"""Check that the GPUs are present, working, whole and idle, and that adapters can read their memory."""

from __future__ import annotations

import os

from ..common.names import counted, listed
from ..probe.facts import Gpu, GpuProcess
from ..topology.rails import EFA
from .model import CheckedNode, Cluster, Outcome, Verdict

# The MPS server holds a CUDA context for its clients and runs no work itself.
HARMLESS_PROCESSES = {"nvidia-cuda-mps-server"}
# An idle GPU uses under 1% of its memory. A container sees the memory of other containers, but not their processes.
BUSY_SHARE = 0.25
# Less than any job's context. A remote desktop's encoder is listed as a compute process.
SMALL_HOLDER_MIB = 256
VENDORS = {"nvidia": "NVIDIA", "amd": "AMD"}

ON_CPUS = "To train on CPUs, set gpu_count to 0."


def driver(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    gpus = node.facts["gpus"]
    if wants_no_gpus(node):
        return None
    is_amd = gpus["vendor"] == "amd"
    if error := gpus["error"]:
        if is_amd:
            advice = "Add the login to the groups render and video, or give the container /dev/kfd and /dev/dri."
        elif "version mismatch" in error:
            advice = "The driver was upgraded while its old kernel module was loaded: reboot the node."
        else:
            advice = "Look for Xid lines in `dmesg` and reboot the node. If that fails, have it replaced."
        return Outcome(
            Verdict.FAIL, f"the {VENDORS[str(gpus['vendor'])]} driver is not working: {error}", f"{advice} {ON_CPUS}"
        )
    if count := gpus["without_driver"]:
        lack = "the driver amdgpu lists none" if is_amd else "no nvidia-smi on the PATH"
        advice = f"Install the {'amdgpu' if is_amd else 'NVIDIA'} driver. {ON_CPUS}"
        return Outcome(Verdict.WARN, f"{counted_gpus(count, node)} on the PCI bus, but {lack}", advice)
    return Outcome(Verdict.PASS, f"driver {gpus['devices'][0]['driver']}") if gpus["devices"] else None


def count(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    if wants_no_gpus(node) or node.facts["gpus"]["error"]:
        return None
    present = {gpu["index"] for gpu in node.facts["gpus"]["devices"]}
    summary = f"the node has {counted_gpus(len(present), node)}"
    # With no GPU at all, the user may mean other accelerators, so only warn.
    shortfall: Verdict = Verdict.FAIL if present else Verdict.WARN
    if node.gpu_indices is not None:
        if absent := [index for index in node.gpu_indices if index not in present]:
            advice = "Correct launch_gpus. Indices start at 0."
            return Outcome(shortfall, f"the job asks for GPU {listed(absent)}, but {summary}", advice)
    elif node.placement.gpu_count > len(present):
        advice = f"Compare with `{listing_command(node)}`, and correct gpu_count or have the node repaired."
        return Outcome(shortfall, f"gpu_count is {node.placement.gpu_count}, but {summary}", advice)
    elif "gpu_count" not in node.placement.overridden and len(present) < (
        most_common := cluster.most_common(_present) or 0
    ):
        advice = f"If it should have as many, look for {lost_gpu_sign(node)} in `dmesg`. If not, set its gpu_count."
        return Outcome(Verdict.WARN, f"{summary}; peers have {most_common}", advice)
    return Outcome(Verdict.PASS, summary) if present else None


def busy(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not (gpus := _wanted(node)):
        return None
    if held := [f"GPU {gpu['index']} is held by {_names(users)}" for gpu in gpus if (users := holders_of(gpu))]:
        return Outcome(
            Verdict.FAIL,
            listed(held, 4),
            f"End those processes ({cluster.stop_command} ends a run of Muster's), choose other GPUs with launch_gpus, "
            "or share them with launch_allow_busy_gpus=true.",
        )
    if full := [f"GPU {gpu['index']} has {gpu['memory_used_mib']} MiB in use" for gpu in gpus if _is_full(gpu)]:
        advice = "Look for its holder with `fuser -v /dev/nvidia* /dev/kfd`, or in other containers."
        return Outcome(Verdict.WARN, f"{listed(full, 4)}, by no process that this login can see", advice)
    if small := [f"GPU {gpu['index']} is also used by {_names(users)}" for gpu in gpus if (users := _users_of(gpu))]:
        advice = f"That holds under {SMALL_HOLDER_MIB} MiB, so the job can start. End it if the job needs all memory."
        return Outcome(Verdict.WARN, listed(small, 4), advice)
    if any(gpu["processes"] is None for gpu in gpus):
        return Outcome(Verdict.UNKNOWN, "nvidia-smi did not list processes", "Run nvidia-smi on the node.")
    return Outcome(Verdict.PASS, f"{counted(len(gpus), 'GPU')} free")


def partitions(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """CUDA offers a process one MIG instance and hides all else. AMD's partitions each count as a GPU."""
    if not (gpus := _wanted(node)):
        return None
    if not (split := [gpu for gpu in gpus if gpu["partition"]]):
        return Outcome(Verdict.PASS, "no GPU is partitioned")
    if node.facts["gpus"]["vendor"] == "amd":
        whole = cluster.count_by(_has_whole_gpus)[True]
        detail = f"the GPUs are partitioned as {split[0]['partition']}, and show as {len(gpus)} devices"
        return Outcome(
            Verdict.FAIL if whole else Verdict.WARN,
            detail + (f"; they are whole on {counted(whole, 'peer')}" if whole else ""),
            "For whole GPUs, run `amd-smi set --memory-partition NPS1`, then `amd-smi set --compute-partition SPX`.",
        )
    visible = node.placement.settings.get("CUDA_VISIBLE_DEVICES")
    if visible and "MIG-" in visible["value"]:
        return Outcome(Verdict.PASS, "the job names its MIG instances")
    return Outcome(
        Verdict.FAIL if len(gpus) > 1 else Verdict.WARN,
        f"MIG is enabled on GPU {listed((gpu['index'] for gpu in split), 8)}, so CUDA offers only a part of one GPU",
        "Turn it off with `nvidia-smi -mig 0`.",
    )


def direct(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """Check GPUDirect RDMA. A launch on one node does not need it, and GeForce cards do not have it."""
    gpus = node.facts["gpus"]
    if not (node.rails and gpus["devices"] and gpus["vendor"] == "nvidia") or "GeForce" in gpus["devices"][0]["name"]:
        return None
    if len(cluster.nodes) < 2 and not node.collected:
        return None
    if gpus["gpudirect"] == "peer_memory":
        return Outcome(Verdict.PASS, "the peer memory module is loaded")
    if gpus["gpudirect"] == "dma_buf":
        return Outcome(Verdict.PASS, "the open kernel module and this kernel support DMA-BUF")
    if node.placement.fabric.kind == EFA:  # its driver reads GPU memory by itself
        return None
    advice = "Without either, traffic is copied through host memory. Run `modprobe nvidia_peermem`."
    if not gpus["gpudirect"]:
        detail = "no nvidia_peermem, and /proc/driver/nvidia does not show DMA-BUF support"
        return Outcome(Verdict.UNKNOWN, detail, advice)
    detail = "GPUDirect RDMA is off: nvidia_peermem is not loaded, and this driver and kernel lack DMA-BUF"
    return Outcome(Verdict.WARN, detail, advice)


def wants_no_gpus(node: CheckedNode) -> bool:
    return node.gpu_indices == [] or ("gpu_count" in node.placement.overridden and node.placement.gpu_count == 0)


def holders_of(gpu: Gpu) -> list[GpuProcess]:
    """Return the processes that are in a job's way."""
    return [process for process in _users_of(gpu) if (process["used_mib"] or SMALL_HOLDER_MIB) >= SMALL_HOLDER_MIB]


def counted_gpus(number: int, node: CheckedNode) -> str:
    return counted(number, f"{VENDORS.get(node.facts['gpus']['vendor'] or '', '')} GPU".strip())


def listing_command(node: CheckedNode) -> str:
    return "amd-smi list" if node.facts["gpus"]["vendor"] == "amd" else "nvidia-smi -L"


def lost_gpu_sign(node: CheckedNode) -> str:
    return "errors of amdgpu" if node.facts["gpus"]["vendor"] == "amd" else "Xid 79"


def _wanted(node: CheckedNode) -> list[Gpu]:
    indices = range(node.placement.gpu_count) if node.gpu_indices is None else node.gpu_indices
    return [gpu for gpu in node.facts["gpus"]["devices"] if gpu["index"] in indices]


def _users_of(gpu: Gpu) -> list[GpuProcess]:
    return [
        process for process in gpu["processes"] or () if os.path.basename(process["name"]) not in HARMLESS_PROCESSES
    ]


def _has_whole_gpus(node: CheckedNode) -> bool | None:
    return not any(gpu["partition"] for gpu in _wanted(node)) if _wanted(node) else None


def _present(node: CheckedNode) -> int | None:
    return len(node.facts["gpus"]["devices"]) or None


def _names(processes: list[GpuProcess]) -> str:
    return listed((f"{process['name']} (pid {process['pid'] or 'hidden'})" for process in processes), 2)


def _is_full(gpu: Gpu) -> bool:
    return bool(gpu["memory_mib"] and (gpu["memory_used_mib"] or 0) > BUSY_SHARE * gpu["memory_mib"])
