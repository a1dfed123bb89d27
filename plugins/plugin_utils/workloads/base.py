"""Base class of the bundled workloads."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from ..config.settings import ROLES, Settings
from ..config.setup_steps import SetupStep


class Workload(ABC):
    name: ClassVar[str]  # also the name of its role
    packages: ClassVar[tuple[str, ...]]  # installed unless the user gives requirements
    script: ClassVar[str]  # relative to the working folder
    checkpoint_dir: str  # relative to the working folder
    resume_args: list[str]  # appended when a checkpoint exists

    @abstractmethod
    def __init__(self, settings: Settings) -> None:
        """Raise MusterError for settings that would make the job fail."""

    @property
    def source(self) -> Path | None:
        """The controller directory whose files are copied into the working directory."""
        return ROLES / self.name / "files"

    @property
    def tree(self) -> str | None:
        """A directory under muster_home that `steps` builds. It is copied into the working directory first."""
        return None

    def steps(self, python: dict[str, str]) -> list[SetupStep]:
        """Return the set-up steps that follow the environment. `python` is the module option that selects it."""
        return []

    @abstractmethod
    def args(self, world_size: int, on_gpus: bool) -> list[str]:
        """Return the script's arguments. The user's launch_args are appended."""

    @abstractmethod
    def sample_args(self, on_gpus: bool, prompt: str | None, length: int) -> list[str]:
        """Return the script and arguments that print a sample from the checkpoint."""
