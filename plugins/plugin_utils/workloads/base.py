"""What a launch needs to know about a bundled job."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from ..config.settings import ROLES, Settings
from ..config.setup_steps import SetupStep


class Workload(ABC):
    name: ClassVar[str]  # also that of its role
    packages: ClassVar[tuple[str, ...]]  # unless the user gives requirements
    script: ClassVar[str]  # relative to the working folder
    checkpoint_dir: str  # relative to the working folder
    resume_args: list[str]  # added when a checkpoint is there

    @abstractmethod
    def __init__(self, settings: Settings) -> None:
        """Raises MusterError for settings that the job would fail on."""

    @property
    def source(self) -> Path | None:
        """A controller folder whose files go into the working folder."""
        return ROLES / self.name / "files"

    @property
    def tree(self) -> str | None:
        """A folder that `steps` builds, relative to muster_home, whose files go into the working folder first."""
        return None

    def steps(self, python: dict[str, str]) -> list[SetupStep]:
        """What to build after the environment. `python` holds the module option that names that environment."""
        return []

    @abstractmethod
    def args(self, world_size: int, on_gpus: bool) -> list[str]:
        """The script's arguments. The user's launch_args follow them."""

    @abstractmethod
    def sample_args(self, on_gpus: bool, prompt: str | None, length: int) -> list[str]:
        """A script and its arguments that print text from the checkpoint, and nothing else."""
