"""Refuse commands and options that would make a job go wrong without a clear error."""

import re
from collections.abc import Sequence

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from .launchers import COMMAND, LAUNCHERS, Launcher

_SEPARATE = "If each node is meant to train by itself, say so with"

# Muster sets these launcher options, and the user's arguments would override them.
_WORLD_OPTIONS = re.compile(
    r"--?(nnodes|node.rank|nproc.per.node|master.(addr|port)|rdzv.(backend|endpoint|id)|standalone|max.restarts"
    r"|num.(machines|processes)|machine.rank|main.process.(ip|port)|cpu|np|n|N|H|host|hostfile|machinefile)(=.*)?"
)

_ONE_GPU_EACH = "hides a node's other GPUs from each rank, and NCCL then crashes. Use launch_slurm_gpus"
_SBATCH_OPTIONS = {
    "gpus-per-task": _ONE_GPU_EACH,
    "ntasks-per-gpu": _ONE_GPU_EACH,
    "gpu-bind": _ONE_GPU_EACH,
    "signal": "would kill the ranks. They get SIGTERM launch_save_grace before the time is up",
    **dict.fromkeys(("ntasks", "ntasks-per-node"), "would start ranks that train alone. Use launch_nproc_per_node"),
    **dict.fromkeys(("gres", "gpus", "gpus-per-node"), "is set by launch_slurm_gpus"),
    **dict.fromkeys(("cpus-per-task", "cpus-per-gpu"), "is set by launch_slurm_cpus"),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), "is set by launch_slurm_memory"),
    **dict.fromkeys(("time", "time-min"), "is set by launch_time_limit"),
    "nodes": "is set by launch_nodes",
    "partition": "is set by launch_slurm_partition",
    "account": "is set by launch_slurm_account",
    "requeue": "is set by launch_slurm_requeues",
    **dict.fromkeys(
        ("array", "chdir", "clusters", "error", "export", "job-name", "output", "wait", "wrap"),
        "would lose track of the job",
    ),
}


def check_command(command: str, nodes: int, under_slurm: bool) -> None:
    """A shell line runs once per node, so a launcher in it must be told of the others."""
    for line in re.split(r"[\n;&|]+", re.sub(r"(?m)\\\n|(^|\s)#.*", " ", command)):
        if under_slurm and re.match(r"\s*(exec\s+)?(srun|sbatch)\s", line):
            raise MusterError(
                "launch_command already runs once on each node of the allocation. Take out srun or sbatch."
            )
        if nodes == 1:
            continue
        if _calls(line, r"torchrun|\S*python\S*\s+-m\s+torch\.distributed\.run") and not (
            "--nnodes" in line or "PET_NNODES" in command
        ):
            raise MusterError(
                "torchrun in launch_command has no --nnodes, so each node would train alone. "
                f"Use launch_script, which sets it. {_SEPARATE} --nnodes=1."
            )
        if _calls(line, r"accelerate\s+launch") and not re.search(r"--machine.rank|--num.machines[= ]1\b", line):
            raise MusterError(
                "accelerate launch in launch_command has no --machine_rank, so each node would train alone. "
                f"Use launch_script with launch_launcher=accelerate. {_SEPARATE} --num_machines=1."
            )


def _calls(line: str, program: str) -> bool:
    """Whether the line calls the program with visible options. Those in a shell variable cannot be checked."""
    call = re.match(rf"\s*(\w+=\S*\s+|exec\s+|then\s+|uv run\s+)*(\S*/)?({program})\s(.*)", line)
    return bool(call and not re.search(r"(^|\s)\"?\$(?!\{?@)\S*\s+\S", call[4]))


def check_launcher_args(launcher: Launcher, words: Sequence[str]) -> None:
    if words and not launcher.takes_args:
        names = listed(name for name, other in LAUNCHERS.items() if other.takes_args)
        raise MusterError(f"launch_launcher_args is for the launchers {names}. Leave it out.")
    for word in words:
        if _WORLD_OPTIONS.fullmatch(word):
            raise MusterError(
                f"launch_launcher_args has {word}, but Muster sets the ranks and the rendezvous, "
                "so that one world forms. See launch_nodes, launch_nproc_per_node, launch_port and launch_max_restarts."
            )


def check_preload(launcher: Launcher, modules: Sequence[str]) -> None:
    needed = " or ".join(f"launch_launcher={name}" for name, other in LAUNCHERS.items() if other.can_preload)
    if modules and launcher == COMMAND:
        raise MusterError(
            f"launch_preload needs launch_script with {needed}. "
            "A launch_command or launch_task starts its own processes, so leave launch_preload out."
        )
    if modules and not launcher.can_preload:
        raise MusterError(f"launch_preload needs {needed}, not {launcher.name}. Set that, or leave it out.")
    for module in modules:
        if not all(part.isidentifier() for part in module.split(".")) or module.endswith(".py") or module == "__main__":
            raise MusterError(
                f"launch_preload has {module!r}. Write each module as after `import`, such as torch or "
                "torch.distributed.fsdp, and not as a file or a package to install."
            )


def check_sbatch_options(words: Sequence[str]) -> None:
    for word in words:
        named = re.fullmatch(r"--([a-z][a-z-]+)(=[^\x00-\x1f\"'\\]*)?", word)
        if not named:
            raise MusterError(
                f"launch_slurm_options has {word!r}. Write each as --name or --name=value, with no quotes."
            )
        # sbatch accepts any prefix of an option's name.
        if matches := [name for name in _SBATCH_OPTIONS if name.startswith(named[1])]:
            option = min(matches, key=len)
            raise MusterError(f"launch_slurm_options may not have --{option}, which {_SBATCH_OPTIONS[option]}.")
