"""The names that Tensor Cloud's guide uses, on Muster's library. This is not the vendor's package."""

from __future__ import annotations

import functools
from typing import Any, SupportsFloat

import muster
from muster import device as get_device
from muster import log

from . import persist

__all__ = ["get_device", "initialize_distributed_training", "log", "logAccuracy", "persist"]


def initialize_distributed_training() -> None:
    if muster.init().type == "cpu":
        _let_ddp_take_the_cpu()


def logAccuracy(accuracy: SupportsFloat) -> None:
    muster.log_metrics({"accuracy": accuracy})
    log(f"accuracy {accuracy:.6g}")


@functools.cache
def _let_ddp_take_the_cpu() -> None:
    """The guide writes `DDP(model, device_ids=[device])`, which PyTorch refuses for a model on the CPU."""
    from torch.nn.parallel import DistributedDataParallel

    original = DistributedDataParallel.__init__

    @functools.wraps(original)
    def without_devices(
        self: Any, module: Any, device_ids: Any = None, output_device: Any = None, *args: Any, **options: Any
    ) -> None:
        original(self, module, None, None, *args, **options)

    DistributedDataParallel.__init__ = without_devices
