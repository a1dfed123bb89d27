"""List RDMA devices and ports from sysfs, which needs neither root nor the diagnostic tools."""

from __future__ import annotations

import ipaddress
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..common.verbs import verbs_devices
from . import kernel, nvswitch_ports, pci
from .facts import Adapter, Gpu, Port, Rdma

DEVICES = Path("/sys/class/infiniband")
VERBS = Path("/sys/class/infiniband_verbs")
AMAZON = "0x1d0f"
GIDS_READ = 16  # of 256 or more, which the kernel fills from the start


def rdma(gpus: Sequence[Gpu]) -> Rdma:
    devices = adapters(DEVICES, gpus)
    listed, error = verbs_devices() if devices else ([], None)
    return {
        "devices": devices,
        "verbs_error": error,
        "verbs_devices": None if error else listed,
        "vendor_stack": shutil.which("ofed_info") is not None,
    }


def adapters(root: Path, gpus: Sequence[Gpu] = ()) -> list[Adapter]:
    if not (folders := [root / name for name in kernel.names(root) if (root / name).is_dir()]):
        return []
    files = {kernel.text(VERBS / name / "ibdev"): f"/dev/infiniband/{name}" for name in kernel.names(VERBS)}
    # The bus also has the GPUs that a broken driver does not list, or that belong to another container.
    addresses = {*pci.find(pci.NVIDIA, pci.DISPLAY), *pci.find(pci.AMD, pci.DISPLAY, pci.ACCELERATOR)}
    addresses.update(gpu["pci"] for gpu in gpus if gpu["pci"])
    switches = {pci.switch_of(pci.DEVICES / address) for address in addresses}
    found = [_adapter(folder, files.get(folder.name), switches) for folder in folders]
    for adapter in nvswitch_ports.find(root, found, gpus, addresses):
        adapter["node_local"] = "nvswitch"
    return found


def _adapter(folder: Path, device_file: str | None, gpu_switches: set[str | None]) -> Adapter:
    device = folder / "device"
    numbers = sorted(int(name) for name in kernel.names(folder / "ports") if name.isdecimal())
    interfaces = kernel.names(device / "net")
    above = [upper for name in interfaces for upper in _interfaces_above(device / "net" / name)]
    # Azure puts an adapter under a VM's Ethernet interface to speed it up. It has no RDMA to other VMs.
    accelerates = folder.name.startswith("mlx5_an") or any(_driver(upper / "device") == "hv_netvsc" for upper in above)
    switch = pci.switch_of(device)
    return {
        "name": folder.name,
        "model": kernel.text(folder / "hca_type"),
        "firmware": kernel.text(folder / "fw_ver"),
        "driver": "efa" if kernel.text(device / "vendor") == AMAZON else _driver(device),
        "pci": pci.address_in(device.resolve().name),
        "gpu_switch": switch if switch in gpu_switches else None,
        "node_local": "accelerated_networking" if accelerates else None,
        "interfaces": interfaces,
        "upper_interfaces": sorted({upper.name for upper in above}),
        "device_file": device_file,
        "device_file_usable": os.access(device_file, os.R_OK | os.W_OK) if device_file else None,
        "ports": [_port(folder, number) for number in numbers],
    }


def _driver(device: Path) -> str | None:
    return (device / "driver").resolve().name if (device / "driver").is_symlink() else None


def _interfaces_above(interface: Path) -> list[Path]:
    """Return the folders of the bonds, VLANs and bridges that send through an interface."""
    links = (name for name in kernel.names(interface) if name == "master" or name.startswith("upper_"))
    nearest = {(interface / name).resolve() for name in links}
    return [folder for upper in nearest for folder in (upper, *_interfaces_above(upper))]


def _port(device: Path, number: int) -> Port:
    folder = device / "ports" / str(number)
    rate = re.match(r"\d+(\.\d+)?(?= Gb)", kernel.text(folder / "rate") or "")
    layer = kernel.text(folder / "link_layer")
    return {
        "device": device.name,
        "number": number,
        "state": _label(folder / "state"),
        "physical_state": _label(folder / "phys_state"),
        "link_layer": layer,
        "rate_gbps": float(rate[0]) if rate else None,
        "has_address": _has_address(folder / "gids") if layer == "Ethernet" else None,
    }


def _has_address(gids: Path) -> bool | None:
    """A RoCE port gets a GID for each IP address of its interfaces. Without one it has only link-local GIDs."""
    texts = (kernel.text(gids / str(index)) for index in range(GIDS_READ))
    addresses = (ipaddress.IPv6Address(text) for text in texts if text)
    return any(not (gid.is_unspecified or gid.is_link_local) for gid in addresses) if gids.is_dir() else None


def _label(path: Path) -> str | None:
    """Read a value such as `4: ACTIVE` and return `ACTIVE`."""
    value = kernel.text(path)
    return value and value.rpartition(": ")[2]
