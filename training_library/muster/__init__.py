"""Helpers for training scripts. They work under any launcher and in a single process, on GPUs and on CPUs."""

from ._checkpoints import checkpoint_saved
from ._metrics import log_metrics
from ._once import once_per_node
from ._world import device, init, log, rank, world_size

__all__ = ["checkpoint_saved", "device", "init", "log", "log_metrics", "once_per_node", "rank", "world_size"]
