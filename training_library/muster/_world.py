"""Read this process's rank and the world size from the launcher's variables."""

from __future__ import annotations

import atexit
import os
import socket
import sys
from datetime import timedelta
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

# Variables that count the copies of a script, where what started them gives them no RANK, and the remedy for each.
_COPIES = {
    "SLURM_STEP_NUM_TASKS": "Start it with torchrun under srun, or with launch_script.",
    "OMPI_COMM_WORLD_SIZE": "Start it with launch_script and launch_launcher=mpirun.",
    "MUSTER_NODES": "Start it with launch_script, or call torchrun in launch_command.",
}


def rank() -> int:
    """This worker's number in the whole job, from 0."""
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    """The number of workers in the whole job."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def local_rank() -> int:
    if world_size() > 1 and "LOCAL_RANK" not in os.environ:
        raise _unset("LOCAL_RANK", "Without it, a node's workers would all take its first GPU. Use torchrun.")
    return int(os.environ.get("LOCAL_RANK", 0))


def node() -> str:
    return os.environ.get("MUSTER_NODE") or socket.gethostname()


def device() -> torch.device:
    """This worker's GPU, or the CPU where torch sees none."""
    import torch

    return torch.device("cuda", local_rank()) if torch.cuda.is_available() else torch.device("cpu")


def init(*, timeout: float | None = None) -> torch.device:
    """Select this worker's device, form the default process group unless there is one, and return the device.

    A single process gets a group of one, so that DDP and DistributedSampler need no second path. `timeout` is the
    seconds that a collective may take; the default is PyTorch's. It raises if the run has GPUs and torch sees none.
    """
    _refuse_to_train_alone()
    import torch
    import torch.distributed as dist

    own = device()
    on_gpu = own.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(own)
    if dist.is_initialized():
        return own
    if not on_gpu:
        _refuse_to_leave_gpus_idle(torch.__version__)
    options: dict[str, Any] = {"device_id": own} if on_gpu else {}
    if timeout is not None:
        options["timeout"] = timedelta(seconds=timeout)
    if "RANK" not in os.environ:
        options.update(store=dist.HashStore(), rank=0, world_size=1)
    dist.init_process_group("nccl" if on_gpu else "gloo", **options)
    if not on_gpu:
        # gloo's threads can abort a Python that exits around them. NCCL is left alone: closing it waits for peers,
        # which would keep a worker that has crashed from ending.
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return own


def log(*values: object, **options: Any) -> None:
    """`print`, on rank 0 only, and flushed."""
    if rank() == 0:
        print(*values, **{"flush": True, **options})


def warn(text: str) -> None:
    print(f"muster: {text}", file=sys.stderr, flush=True)


def _refuse_to_train_alone() -> None:
    if "RANK" not in os.environ:
        for name, remedy in _COPIES.items():
            if (copies := int(os.environ.get(name) or 1)) > 1:
                raise _unset("RANK", f"{name} is {copies}, so each copy of this script would train alone. {remedy}")


def _refuse_to_leave_gpus_idle(version: str) -> None:
    """A script may hide the GPUs on purpose. Outside Muster, only CUDA_VISIBLE_DEVICES shows that it has any."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    problem = f"rank {rank()} on {node()} was given GPUs that torch {version} cannot use."
    if os.environ.get("MUSTER_ON_GPUS") and visible not in ("", "-1"):
        variable = "launch_slurm_gpus" if "SLURM_JOB_ID" in os.environ else "gpu_count"
        raise RuntimeError(f"{problem} Install a build that fits them or, to train on CPUs, set {variable}=0.")
    if visible not in (None, "", "-1"):
        warn(f"{problem} It runs on the CPU.")


def _unset(name: str, advice: str) -> RuntimeError:
    """In PyTorch's words, which people search for and the diagnosis knows."""
    return RuntimeError(f"environment variable {name} expected, but not set. {advice}")
