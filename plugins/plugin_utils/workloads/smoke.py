"""The smoke workload: a small character-level model, with its code in roles/smoke/files."""

from ...module_utils.common.errors import MusterError
from ..config.settings import Settings
from ..setup.environment import TORCH
from .base import Workload


class Smoke(Workload):
    name = "smoke"
    packages = TORCH  # the model needs no numpy, but torchrun warns without it
    script = "smoke_train.py"

    def __init__(self, settings: Settings) -> None:
        for variable in ("smoke_steps", "smoke_save_every"):
            if settings[variable] < 1:
                raise MusterError(f"{variable} is {settings[variable]}. It must be 1 or more.")
        self.checkpoint_dir = settings["launch_checkpoint_dir"] or "checkpoints"
        self.resume_args = ["--resume"]
        self._length = [f"--steps={settings['smoke_steps']}", f"--save-every={settings['smoke_save_every']}"]

    def args(self, world_size: int, on_gpus: bool) -> list[str]:
        return [*self._length, f"--checkpoint-dir={self.checkpoint_dir}", f"--device={'cuda' if on_gpus else 'cpu'}"]

    def sample_args(self, on_gpus: bool, prompt: str | None, length: int) -> list[str]:
        words = ["smoke_sample.py", f"--checkpoint-dir={self.checkpoint_dir}", f"--length={length}"]
        return [*words, f"--prompt={prompt}"] if prompt else words
