"""Read an RDMA port's error counters, GUID, partition keys and PCIe width from sysfs."""

from __future__ import annotations

import re
from pathlib import Path

from .. import kernel
from ..facts import Adapter
from .facts import PortDetail

# Each read queries the adapter's firmware, so only the counters that a check uses are read.
COUNTERS = (
    "counters/link_downed",
    "counters/symbol_error",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    "counters/link_error_recovery",
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/rnr_nak_retry_err",
)
DRIVER_COUNTERS = {
    "efa": (
        "rx_drops",
        "retrans_timeout_events",
        "unresponsive_remote_events",
        "impaired_remote_conn_events",
        "rdma_read_wr_err",
        "rdma_write_wr_err",
    ),
    "bnxt_en": ("unrecoverable_err", "res_tx_pci_err", "res_rx_pci_err", "res_mem_err", "max_retry_exceeded"),
    "ionic": ("req_tx_retry_excd_err", "tx_rdma_ack_timeout"),
}
KEYS_READ = 8  # of 128, which a subnet manager fills from the start
MAX_PCIE_WIDTH = 32


def port_details(root: Path, adapters: list[Adapter]) -> dict[str, PortDetail]:
    return {
        f"{port['device']}:{port['number']}": _detail(root / port["device"], port["number"], _counter_files(adapter))
        for adapter in adapters
        for port in adapter["ports"]
    }


def _counter_files(adapter: Adapter) -> list[str]:
    if adapter["node_local"]:  # reading those of an NVSwitch's port fills the kernel log with errors
        return []
    return [*COUNTERS, *(f"hw_counters/{name}" for name in DRIVER_COUNTERS.get(adapter["driver"] or "", ()))]


def _detail(device: Path, number: int, counter_files: list[str]) -> PortDetail:
    folder = device / "ports" / str(number)
    counters = {name.partition("/")[2]: kernel.number(folder / name) for name in counter_files}
    guid = (kernel.text(folder / "gids" / "0") or "").replace(":", "")[16:]
    width = kernel.number(device / "device" / "current_link_width")
    return {
        "guid": guid if guid.strip("0") else None,
        "partition_keys": _partition_keys(folder / "pkeys"),
        "counters": {name: value for name, value in counters.items() if value is not None},
        "board": kernel.text(device / "board_id"),
        "pcie_width": width if width and width <= MAX_PCIE_WIDTH else None,  # virtual functions report 0 or 255
    }


def _partition_keys(folder: Path) -> list[int | None]:
    words = [kernel.text(folder / str(index)) or "" for index in range(KEYS_READ)]
    keys = [int(word, 16) if re.fullmatch("0x[0-9a-fA-F]{1,4}", word) else None for word in words]
    while keys and (keys[-1] is None or (len(keys) > 1 and not keys[-1])):
        keys.pop()
    return keys
