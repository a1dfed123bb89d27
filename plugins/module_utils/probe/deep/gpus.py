"""Read the health of a node's GPUs, whichever vendor made them."""

from __future__ import annotations

from ..facts import Gpus
from . import amd, nvidia
from .facts import GpuDetail
from .software import one_line
from .xids import kernel_log, read_xids


def gpu_detail(gpus: Gpus, timeout: float, log: tuple[bool, str] | None = None) -> GpuDetail | None:
    """`log` is the result of `kernel_log`, if the caller has it already. Returns None on a node without GPUs."""
    if not gpus["vendor"]:
        return None
    detail = amd.gpu_detail() if gpus["vendor"] == "amd" else nvidia.gpu_detail(gpus, timeout)
    readable, text = log or kernel_log(timeout)
    if readable:
        detail["xids"] = read_xids(text)
    else:
        detail["errors"]["xids"] = one_line(text)
    return detail
