"""The values of train_workload."""

from .base import Workload
from .nanogpt import NanoGPT
from .smoke import Smoke

WORKLOADS: dict[str, type[Workload]] = {workload.name: workload for workload in (NanoGPT, Smoke)}
