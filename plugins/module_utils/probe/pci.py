"""Read the PCI tree: which GPUs are on the bus, and which devices share a PCIe switch."""

from __future__ import annotations

import re
from pathlib import Path

from . import kernel

DEVICES = Path("/sys/bus/pci/devices")
NVIDIA, AMD = "0x10de", "0x1002"
DISPLAY, ACCELERATOR, NVSWITCH = "0x03", "0x12", "0x0680"  # PCI classes
ADDRESS = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


def find(vendor: str, *classes: str) -> list[str]:
    """Return the addresses of a vendor's devices of these classes."""
    return [
        address
        for address in kernel.names(DEVICES)
        if kernel.text(DEVICES / address / "vendor") == vendor
        if (kernel.text(DEVICES / address / "class") or "").startswith(classes)
    ]


def device_id(address: str) -> str | None:
    return kernel.text(DEVICES / address / "device")


def address_in(text: str | None) -> str | None:
    """Find an address as sysfs spells it. nvidia-smi uses capitals, and eight digits for the domain."""
    found = ADDRESS.search((text or "").lower())
    return found[0] if found else None


def slot_of(address: str) -> str:
    """Drop the function number. The kernel log names a GPU in this form."""
    return address.rpartition(".")[0]


def switch_of(device: Path) -> str | None:
    """Identify the PCIe switch above a device by its root port. None if it has none, as in most virtual machines."""
    path = [part for part in device.resolve().parts if ADDRESS.fullmatch(part)]
    return path[0] if len(path) > 2 else None
