"""Find the faults of GPUs and adapters that the kernel logs without an Xid."""

from __future__ import annotations

import re

from .. import pci
from .facts import KernelEvent
from .xids import age_at

# Each pattern follows the driver's name on a line.
PATTERNS = {
    "reset_required": ("NVRM", r"NV_ERR_RESET_REQUIRED"),
    "uncorrected_error": ("amdgpu", r"[1-9]\d* (?:new )?uncorrectable hardware errors detected|[Pp]oison is consumed"),
    "deferred_error": ("amdgpu", r"[1-9]\d* (?:new )?deferred hardware errors detected"),
    "start_failed": ("amdgpu", r"Fatal error during GPU init|GPU reset(?:\(\d+\))? failed"),
    "reset": ("amdgpu", r"GPU reset begin|Queue preemption failed"),
    "adapter_fatal": ("mlx5_core", r"health compromised|Fatal error \d+ detected|health recovery failed"),
    "adapter_power": ("mlx5_core", r"Detected insufficient power on the PCIe slot"),
    "adapter_heat": ("mlx5_core", r"Port module event.*High Temperature"),
}
RECOVERED = re.compile(r"mlx5_core.*health recover(?:y succeeded|ed)")
MAX_EVENTS = 200


def read_events(log: str) -> list[KernelEvent]:
    recoveries = {pci.address_in(match[0]): match.start() for match in RECOVERED.finditer(log)}
    events: dict[tuple[str, str | None], KernelEvent] = {}
    for kind, (driver, pattern) in PATTERNS.items():
        for match in re.finditer(rf"{driver}.*?\b(?:{pattern}).*", log):
            address = pci.address_in(match[0])
            events[kind, address] = {
                "kind": kind,
                "slot": pci.slot_of(address) if address else None,
                "count": events[kind, address]["count"] + 1 if (kind, address) in events else 1,
                "age": age_at(log, match.start()),
                "line": " ".join(match[0].split())[:240],
                "recovered": kind == "adapter_fatal" and recoveries.get(address, -1) > match.start(),
            }
    return list(events.values())[:MAX_EVENTS]
