"""The backends by name."""

from ..job import Job
from .base import Backend
from .slurm import SlurmBackend
from .ssh import SshBackend

BACKENDS: dict[str, type[Backend]] = {backend.name: backend for backend in (SshBackend, SlurmBackend)}


def backend_for(job: Job) -> type[Backend]:
    return BACKENDS[job.settings["launch_backend"]]
