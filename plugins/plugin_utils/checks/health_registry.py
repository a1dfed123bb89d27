"""List the checks of health.yml. They are separate from the preflight checks so that a launch does not import them."""

from ...module_utils.preflight.model import Check
from ...module_utils.preflight.registry import CHECKS
from . import adapters, counters, gpu_condition, gpu_software, kernel_log, reach, sweep, system, xids

# All of these need the deep probe. The first two replace the preflight checks of the same name.
_FOR_HEALTH = (
    Check("gpu_count", gpu_condition.count),
    Check("gpu_busy", gpu_condition.busy),
    Check("ib_software", adapters.software, nccl_only=True),
    Check("ib_firmware", adapters.firmware),
    Check("ib_partition_key", adapters.partition_key),
    Check("ib_pcie_width", adapters.pcie_width),
    Check("ib_link_flaps", counters.flaps),
    Check("ib_error_counters", counters.errors),
    Check("ib_kernel_log", kernel_log.adapters),
    Check("ib_hosts_seen", sweep.hosts_seen),
    Check("ib_switch_links", sweep.switch_links),
    Check("ipoib_mtu", adapters.ipoib_mtu),
    Check("fabric_reach", reach.fabric_reach),
    Check("gpu_driver_version", gpu_software.driver_version),
    Check("gpu_cuda_library", gpu_software.cuda_library),
    Check("gpu_fabric_manager", gpu_software.fabric_manager),
    Check("gpu_ecc", gpu_condition.ecc),
    Check("gpu_remapped_rows", gpu_condition.remapped_rows),
    Check("gpu_xid", xids.xids),
    Check("gpu_kernel_log", kernel_log.gpus),
    Check("gpu_recovery_action", gpu_condition.recovery_action),
    Check("gpu_throttling", gpu_condition.throttling),
    Check("gpu_nvlink", gpu_condition.nvlink),
    Check("gpu_xgmi", gpu_condition.xgmi),
    Check("gpu_pcie_width", gpu_condition.pcie_width),
    Check("disk_space", system.disk_space),
    Check("numa_balancing", system.numa_balancing),
    Check("clock_skew", system.clock_skew),
)


def _area(check: Check) -> int:
    """Return the sort key for reports: fabric checks first, then GPU checks, then host checks."""
    return {"ib": 0, "roce": 1, "efa": 1, "ipoib": 1, "fabric": 2, "gpu": 3}.get(check.name.partition("_")[0], 4)


HEALTH_CHECKS = tuple(sorted({check.name: check for check in (*CHECKS, *_FOR_HEALTH)}.values(), key=_area))
