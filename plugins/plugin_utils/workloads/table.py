"""Map each value of train_workload to its class."""

from .base import Workload
from .nanogpt import NanoGPT
from .smoke import Smoke

WORKLOADS: dict[str, type[Workload]] = {workload.name: workload for workload in (NanoGPT, Smoke)}
