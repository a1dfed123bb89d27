"""List a node's GPUs, whichever vendor made them."""

from __future__ import annotations

from . import amd, nvidia
from .facts import Gpus


def gpus(timeout: float) -> Gpus:
    """Prefer the vendor whose GPUs work. An image may have nvidia-smi on a machine with AMD's GPUs."""
    found = [listing for listing in (nvidia.gpus(timeout), amd.gpus()) if listing]
    nothing: Gpus = {"vendor": None, "devices": [], "error": None, "without_driver": 0, "gpudirect": None}
    return max(found, key=lambda listing: bool(listing["devices"]), default=nothing)
