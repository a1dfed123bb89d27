"""Check the driver's version, libcuda and Fabric Manager."""

from collections.abc import Hashable

from ...module_utils.common.names import listed
from ...module_utils.preflight.model import CheckedNode, Cluster, Outcome, Verdict, most_common_by_kind
from .gpu_condition import vitals
from .versions import Version

RESTART_MANAGER = (
    "CUDA fails with error 802 until it runs. Start nvidia-fabricmanager, whose version must equal the driver's. "
    "In a virtual machine it may be the provider's to start."
)


def driver_version(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not (version := _driver(node)):
        return None
    advice = "Install the same driver on all nodes, and reboot."
    if series := node.expected.get("gpu_driver_version"):
        if not version.is_within(series):
            return Outcome(Verdict.FAIL, f"driver {version.text}; you expect {series}", advice)
    elif (most_common := cluster.cached(_common_drivers).get(node.facts["gpus"]["vendor"])) and version != most_common:
        return Outcome(Verdict.WARN, f"driver {version.text}; peers have {most_common.text}", advice)
    return Outcome(Verdict.PASS, f"driver {version.text}")


def cuda_library(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """Compare libcuda with the kernel module. nvidia-smi checks only NVML, which jobs do not use."""
    if not (gpus := node.deep["gpus"]) or not (module := gpus["module_version"]):
        return None
    if not (library := gpus["cuda_library_version"]):
        advice = "If jobs do not bring it in LD_LIBRARY_PATH, install the driver's libraries and run ldconfig."
        return Outcome(Verdict.UNKNOWN, "the loader's cache has no libcuda.so.1 with a version in its name", advice)
    if library == module:
        return Outcome(Verdict.PASS, f"libcuda and the kernel module are both {module}")
    detail = f"libcuda is {library}, but the kernel module is {module}"
    if Version.of(library).numbers[0] > Version.of(module).numbers[0]:
        return Outcome(
            Verdict.WARN, detail, "That is right for NVIDIA's cuda-compat package. Otherwise, reboot the node."
        )
    return Outcome(
        Verdict.FAIL, detail, "Reboot the node. If they still differ, reinstall the driver or remove cuda-compat."
    )


def fabric_manager(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    """Check Fabric Manager. From Hopper on, each GPU reports its registration, even in containers and VMs."""
    if not (gpus := node.deep["gpus"]):
        return None
    if reporting := [gpu for gpu in vitals(node) if gpu["fabric_state"]]:
        waiting = [gpu for gpu in reporting if (gpu["fabric_state"], gpu["fabric_status"]) != ("Completed", "Success")]
        if not waiting:
            return Outcome(Verdict.PASS, "all GPUs are registered with Fabric Manager")
        state = ", ".join(filter(None, [waiting[0]["fabric_state"], waiting[0]["fabric_status"]]))
        detail = f"GPU {listed((gpu['index'] for gpu in waiting), 8)} not registered with Fabric Manager: {state}"
        return Outcome(Verdict.FAIL, detail, RESTART_MANAGER)
    if (service := gpus["fabric_manager"]) is None:
        return None
    if service == "active":
        return Outcome(Verdict.PASS, "nvidia-fabricmanager is active")
    if service in ("inactive", "failed", "activating", "deactivating"):
        return Outcome(Verdict.FAIL, f"the node has NVSwitches, but nvidia-fabricmanager is {service}", RESTART_MANAGER)
    return Outcome(
        Verdict.UNKNOWN, f"systemd gives no state for nvidia-fabricmanager: {service}", "Look on the host itself."
    )


def _common_drivers(cluster: Cluster) -> dict[Hashable, Version | None]:
    return most_common_by_kind((node.facts["gpus"]["vendor"], _driver(node)) for node in cluster.nodes)


def _driver(node: CheckedNode) -> Version | None:
    return next((Version.of(gpu["driver"]) for gpu in node.facts["gpus"]["devices"]), None)
