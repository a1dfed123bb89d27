"""Read and validate the `launch_*` variables of one host."""

import math
import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed, split_names
from ...module_utils.containers.model import ContainerRequest
from ...module_utils.metrics.patterns import read_patterns
from ..config import parsing
from ..config.job_values import script_arguments, worker_environment
from ..config.settings import Settings
from . import validation
from .container_request import read_container
from .dstack_task import Task, read_task
from .launchers import COMMAND, LAUNCHERS, Launcher
from .python_environment import with_project_source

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
    "launch_slurm_requeues": 0,
    "launch_port": 1,
    "launch_start_timeout": 1,
    "launch_peer_timeout": 1,
    "launch_grace": 0,
    "launch_save_grace": 0,
    "launch_time_limit": 0,
    "launch_hang_timeout": 0,
    "launch_stall_timeout": 0,
    "launch_idle_timeout": 0,
    "launch_idle_percent": 0,
    "launch_max_restarts": 0,
    "launch_spares": 0,
    "launch_src_limit": 0,
    "launch_log_limit": 0.1,
}
_MAXIMUM = {"launch_port": 65535, "launch_nproc_per_node": 1024, "launch_idle_percent": 100}


@dataclass(frozen=True)
class Job:
    """One host's job. Variables that need no parsing stay in `settings`."""

    settings: Settings
    script: list[str]  # ["train.py"], ["-m", "package.train"], or empty
    command: str | None
    args: list[str]  # with launch_extra_args
    resume_args: list[str]
    env: dict[str, str]  # launch_env over muster_env
    gpus: list[int] | None
    checkpoint_dir: str | None
    launcher_args: list[str]
    preload: list[str]
    slurm_options: list[str]
    container: ContainerRequest | None
    task: Task

    @property
    def launcher(self) -> Launcher:
        return COMMAND if self.command else LAUNCHERS[self.settings["launch_launcher"]]

    @property
    def uses_mpi(self) -> bool:
        return self.launcher.needs_mpi or bool(re.search(r"mpirun|mpiexec|(MPI|MUSTER)_HOSTFILE", self.command or ""))

    def shell_lines(self, nodes: int) -> list[tuple[str, int]]:
        """Each shell line of a job on so many nodes, with the number of nodes that run it."""
        if len(self.task.groups) > 1:
            return [(line, group.nodes) for line, group in zip(self.task.lines, self.task.groups, strict=True)]
        return [(self.command, nodes)] if self.command else []

    @property
    def texts(self) -> dict[str, list[str]]:
        """All that goes into a command file, by variable."""
        own_env = self.settings["launch_env"] or {}
        extra_start = len(parsing.words("launch_args", self.settings["launch_args"]))
        return {
            "launch_args": self.args[:extra_start],
            "launch_extra_args": self.args[extra_start:],
            "launch_script": self.script,
            "launch_command": [self.command or ""],
            "launch_prepare": [self.settings["launch_prepare"] or ""],
            "launch_prepare_once": [self.settings["launch_prepare_once"] or ""],
            "launch_on_end": [self.settings["launch_on_end"] or ""],
            "launch_launcher_args": self.launcher_args,
            "launch_runtime_args": self.container["args"] if self.container else [],
            "launch_preload": [" ".join(self.preload)],
            "launch_resume_args": self.resume_args,
            "launch_env": [value for name, value in self.env.items() if name in own_env],
            "muster_env": [value for name, value in self.env.items() if name not in own_env],
        }


def read_job(settings: Settings, given: Container[str] = ()) -> Job:
    """`given` names the variables that the user has set."""
    task = read_task(settings, given)
    settings = with_project_source(task.settings)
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
        args=script_arguments(settings),
        resume_args=parsing.words("launch_resume_args", settings["launch_resume_args"]),
        env=_site_environment(settings) | worker_environment(settings, "launch_env"),
        gpus=_gpus(settings["launch_gpus"]),
        checkpoint_dir=parsing.inner_folder("launch_checkpoint_dir", settings["launch_checkpoint_dir"]),
        launcher_args=parsing.words("launch_launcher_args", settings["launch_launcher_args"]),
        preload=list(dict.fromkeys(split_names(settings["launch_preload"] or []))),
        slurm_options=parsing.words("launch_slurm_options", settings["launch_slurm_options"]),
        container=read_container(settings),
        task=task,
    )
    _check_texts(job)
    validation.check_launcher_args(job.launcher, job.launcher_args)
    validation.check_preload(job.launcher, job.preload)
    validation.check_sbatch_options(job.slurm_options)
    _check_arguments(job)
    _check_checkpoint_options(job)
    read_patterns(settings["launch_metrics"])
    if settings["launch_stall_timeout"] and not settings["launch_watch"]:
        raise MusterError("launch_stall_timeout needs launch_watch, which is false. Use launch_hang_timeout instead.")
    if settings["launch_idle_timeout"] and not settings["launch_watch"]:
        raise MusterError("launch_idle_timeout and a task's `utilization_policy` need launch_watch, which is false.")
    return job


def _check_arguments(job: Job) -> None:
    texts = job.texts
    if any("{checkpoint}" in word for word in texts["launch_args"]):
        raise MusterError("launch_args has {checkpoint}, which is filled in only in launch_resume_args. Move it there.")
    if not job.command or re.search(r"\$\{?[@*1-9]", job.command):
        return
    plain = [] if job.task.has_run_args else [name for name in ("launch_args", "launch_extra_args") if texts[name]]
    if ignored := plain + (["launch_resume_args"] if job.resume_args else []):
        holder = "The commands of launch_task" if job.settings["launch_task"] else "launch_command"
        raise MusterError(f'{holder} would ignore {listed(ignored)}. Put "$@" where the arguments belong.')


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


def _site_environment(settings: Settings) -> dict[str, str]:
    """`muster_env`, without the names to which the job gives a value in any way."""
    own = {*(settings["launch_env"] or {}), *settings["launch_secrets"]}
    if settings["launch_gpus"] is not None:
        own |= {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"}
    return {name: value for name, value in worker_environment(settings, "muster_env").items() if name not in own}


def _gpus(value: Any) -> list[int] | None:
    if value is None or value == "all":
        return None
    words = split_names(value)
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
