"""Read and validate the `launch_*` variables of one host."""

import math
import re
from dataclasses import dataclass
from typing import Any

from ...module_utils.common.errors import MusterError
from ...module_utils.common.run_model import MARKER
from ..config import parsing
from ..config.settings import Settings
from . import validation
from .dstack_task import Task, read_task
from .launchers import COMMAND, LAUNCHERS, Launcher

TAKEN_NAMES = ("health", "benchmark")
MAX_ARGUMENTS = 4096
MAX_TEXT_LENGTH = 100_000  # Linux takes 128 KiB for one argument or variable
MAX_TEXT = 1_000_000

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")

# The smallest value of each number. Those that are off by default are also off at 0.
_MINIMUM = {
    "launch_nproc_per_node": 1,
    "launch_nodes": 1,
    "launch_slurm_cpus": 1,
    "launch_port": 1,
    "launch_start_timeout": 1,
    "launch_peer_timeout": 1,
    "launch_grace": 0,
    "launch_save_grace": 0,
    "launch_time_limit": 0,
    "launch_hang_timeout": 0,
    "launch_max_restarts": 0,
    "launch_spares": 0,
    "launch_src_limit": 0,
    "launch_log_limit": 0.1,
}
_MAXIMUM = {"launch_port": 65535, "launch_nproc_per_node": 1024}

# The launcher or the supervisor gives these a value for each worker.
_RESERVED_ENV = {
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    MARKER,
    "MUSTER_ATTEMPT",
    "MUSTER_NODE_RANK",
}


@dataclass(frozen=True)
class Job:
    """One host's job. Variables that need no parsing stay in `settings`."""

    settings: Settings
    script: list[str]  # ["train.py"], ["-m", "package.train"], or empty
    command: str | None
    args: list[str]
    resume_args: list[str]
    env: dict[str, str]
    gpus: list[int] | None
    checkpoint_dir: str | None
    launcher_args: list[str]
    preload: list[str]
    slurm_options: list[str]
    task: Task

    @property
    def launcher(self) -> Launcher:
        return COMMAND if self.command else LAUNCHERS[self.settings["launch_launcher"]]

    @property
    def uses_mpi(self) -> bool:
        return self.launcher.needs_mpi or bool(re.search(r"mpirun|mpiexec|(MPI|MUSTER)_HOSTFILE", self.command or ""))

    @property
    def texts(self) -> dict[str, list[str]]:
        """All that goes into a command file, by variable."""
        return {
            "launch_script": self.script,
            "launch_command": [self.command or ""],
            "launch_prepare": [self.settings["launch_prepare"] or ""],
            "launch_prepare_once": [self.settings["launch_prepare_once"] or ""],
            "launch_launcher_args": self.launcher_args,
            "launch_preload": [" ".join(self.preload)],
            "launch_args": self.args,
            "launch_resume_args": self.resume_args,
            "launch_env": [*self.env.values()],
        }


def read_job(settings: Settings) -> Job:
    task = read_task(settings)
    settings = task.settings
    for name, least in _MINIMUM.items():
        value, most = settings[name], _MAXIMUM.get(name, 10**9)
        if value is not None and not (math.isfinite(value) and least <= value <= most):
            raise MusterError(f"{name} must be from {least} to {most}, not {value:g}.")
    for name in ("launch_script", "launch_command", "launch_src", "launch_workdir", "launch_venv", "launch_name"):
        if settings[name] is not None and not settings[name].strip():
            raise MusterError(f"{name} is empty. Give it a value, or leave it out.")
    if settings["launch_script"] and settings["launch_command"]:
        raise MusterError("launch_script and launch_command are both set. Keep one of them.")
    if settings["launch_name"]:
        check_name(settings["launch_name"])
    job = Job(
        settings=settings,
        script=_script(settings["launch_script"]),
        command=settings["launch_command"],
        args=parsing.words("launch_args", settings["launch_args"]),
        resume_args=parsing.words("launch_resume_args", settings["launch_resume_args"]),
        env=_environment(settings["launch_env"] or {}),
        gpus=_gpus(settings["launch_gpus"]),
        checkpoint_dir=parsing.inner_folder("launch_checkpoint_dir", settings["launch_checkpoint_dir"]),
        launcher_args=parsing.words("launch_launcher_args", settings["launch_launcher_args"]),
        preload=list(dict.fromkeys(parsing.names(settings["launch_preload"] or []))),
        slurm_options=parsing.words("launch_slurm_options", settings["launch_slurm_options"]),
        task=task,
    )
    _check_texts(job)
    validation.check_launcher_args(job.launcher, job.launcher_args)
    validation.check_preload(job.launcher, job.preload)
    validation.check_sbatch_options(job.slurm_options)
    if settings["launch_slurm_image"]:
        _check_image(job)
    if any("{checkpoint}" in word for word in job.args):
        raise MusterError("launch_args has {checkpoint}, which is filled in only in launch_resume_args. Move it there.")
    if job.command and (job.args or job.resume_args) and not re.search(r"\$\{?[@*1-9]", job.command):
        raise MusterError('launch_command would ignore launch_args and launch_resume_args. Put "$@" where they belong.')
    _check_checkpoint_options(job)
    return job


def _check_checkpoint_options(job: Job) -> None:
    marker = job.settings["launch_checkpoint_marker"]
    if marker is not None and (marker != marker.strip() or not marker or marker[0] in "/~" or marker.endswith("/")):
        raise MusterError(
            f"launch_checkpoint_marker {marker!r} must be a file's name inside a save, such as DONE or *.done."
        )
    if job.checkpoint_dir or not (job.script or job.command):  # a bundled workload names its own folder
        return
    for name in ("launch_resume_args", "launch_checkpoint_marker", "launch_fresh"):
        if job.settings[name]:
            raise MusterError(f"{name} needs launch_checkpoint_dir, the folder in which the job saves.")


def _check_image(job: Job) -> None:
    settings = job.settings
    if settings["launch_backend"] != "slurm":
        raise MusterError("launch_slurm_image needs launch_backend slurm. Over SSH, jobs run on the hosts themselves.")
    if settings["venv_packages"] or settings["venv_requirements"]:
        raise MusterError(
            "launch_slurm_image brings its own packages, so leave out venv_packages and venv_requirements."
        )
    if not (job.script or job.command or settings["train_workload"] == "smoke"):
        raise MusterError("launch_slurm_image is for a job of your own, or for the smoke workload.")


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise MusterError(
            f"launch_name {name!r} must be up to 64 letters, digits, '.', '_' or '-', with a letter or digit first."
        )
    if name in TAKEN_NAMES:
        raise MusterError(f"launch_name {name!r} is taken: Muster keeps its reports under it. Choose another.")


def _script(text: str | None) -> list[str]:
    if text is None:
        return []
    if module := re.fullmatch(r"-m\s+(\S+)", text.strip()):
        return ["-m", module[1]]
    if text.startswith("-") or re.search(r"\.py\s+\S", text):
        raise MusterError(
            f"launch_script {text!r} must be a script or '-m module' alone. Put arguments in launch_args."
        )
    return [text.strip()]


def _environment(given: dict[str, Any]) -> dict[str, str]:
    if reserved := sorted(given.keys() & _RESERVED_ENV):
        raise MusterError(
            f"launch_env may not set {reserved[0]}, which Muster sets for each worker. "
            "See launch_port and fabric_address."
        )
    return parsing.environment("launch_env", given)


def _gpus(value: Any) -> list[int] | None:
    if value is None or value == "all":
        return None
    words = parsing.names(value)
    if not all(re.fullmatch("[0-9]{1,3}", word) for word in words) or len({*map(int, words)}) < len(words):
        raise MusterError(f"launch_gpus must be different GPU indices, such as [0, 1], not {value!r}.")
    return [int(word) for word in words]


def _check_texts(job: Job) -> None:
    for name, texts in job.texts.items():
        if any("\0" in text for text in texts):
            raise MusterError(f"{name} holds a NUL character, which no process can be given.")
        sizes = [len(text.encode(errors="replace")) for text in texts]
        if len(texts) > MAX_ARGUMENTS or max(sizes, default=0) > MAX_TEXT_LENGTH or sum(sizes) > MAX_TEXT:
            raise MusterError(
                f"{name} is past the limit of {MAX_ARGUMENTS} items, {MAX_TEXT_LENGTH} bytes each "
                f"and {MAX_TEXT} in all. Put the data in a file under launch_src."
            )
