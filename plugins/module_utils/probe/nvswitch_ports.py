"""Find the adapter through which an HGX B200 or B300 manages its NVSwitches.

It shows as up to four active InfiniBand ports of 100 Gb/s, which lead to no other node.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from . import kernel, pci
from .facts import Adapter, Gpu

MARK = "SMDL=SW_MNG"  # in the PCI vital product data of some of its functions
RATE_GBPS = 100
CONNECTX_7 = "MT4129"
BOARD_NAMES = re.compile(r"\bB[123]00\b")
BOARD_IDS = ("0x2901", "0x3182")


def find(root: Path, adapters: list[Adapter], gpus: Sequence[Gpu], gpu_addresses: Iterable[str]) -> list[Adapter]:
    """Only root can read the mark. For other users, slow InfiniBand functions of one chip on such a board count."""
    is_board = any(BOARD_NAMES.search(gpu["name"]) for gpu in gpus)
    is_board |= any(pci.device_id(address) in BOARD_IDS for address in gpu_addresses)
    chips = defaultdict(list)
    for adapter in filter(_may_be_one, adapters):
        # A virtual machine may give each function a slot of its own.
        chip = kernel.text(root / adapter["name"] / "sys_image_guid") or pci.slot_of(adapter["pci"] or "")
        chips[chip or adapter["name"]].append(adapter)
    found = []
    for functions in chips.values():
        data = [kernel.text(root / adapter["name"] / "device" / "vpd") for adapter in functions]
        if any(MARK in text for text in data if text) or (is_board and len(functions) > 1 and not any(data)):
            found += functions
    return found


def _may_be_one(adapter: Adapter) -> bool:
    return adapter["model"] in (CONNECTX_7, None) and all(
        port["link_layer"] == "InfiniBand" and (port["rate_gbps"] or 0) <= RATE_GBPS for port in adapter["ports"]
    )
