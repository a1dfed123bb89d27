"""Helpers for training scripts. They work under any launcher and in a single process, on GPUs and on CPUs."""

from ._metrics import log_metrics
from ._once import once_per_node
from ._world import device, init, log, rank, world_size

__all__ = ["device", "init", "log", "log_metrics", "once_per_node", "rank", "world_size"]
