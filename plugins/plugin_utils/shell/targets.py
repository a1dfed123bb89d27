"""Decide where a command runs for each node, and build the command line that enters the run's environment there."""

import shlex
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ...module_utils.common.run_model import BATCH, NodeState, NodeStatus, is_live
from ...module_utils.containers.model import CONTAINER_SCRIPT
from ...module_utils.slurm import login_shell
from ..runs.catalog import RunInfo

# Under sshd, each `bash -c` would otherwise read ~/.bashrc again, which may undo the run's environment.
_BASH = ("bash", "--norc", "-c")

# Gets the path of environment.sh as $0, from which that file finds its folder, and then the working folder, the Python
# environment, the node's rank and the command. The runs of release 0.1.0 have no such file. Variables that name the
# run's own files are unset, so that the command's metrics, saves and stacks are not taken for the job's.
# It is one line, since csh as a login shell cannot quote more.
_ENTER = "; ".join(
    [
        'cd "$1" 2>/dev/null || { echo "The working folder $1 does not exist."; exit 255; }',
        "if [[ $3 ]]; then export MUSTER_NODE_RANK=$3; fi",
        'if [[ -e $0 ]]; then source "$0" 2>/dev/null; else export VIRTUAL_ENV=$2 PATH=$2/bin:$PATH; fi',
        'for _muster_name in ${!MUSTER_@} ${!TORCH_@}; do [[ ${!_muster_name} != "${0%/*}"/* ]] || unset $_muster_name',
        "done",
        "unset MUSTER_STACKS",
        'exec "${@:4}"',
    ]
)

# The user's ~/.bashrc may activate another Python environment or change the folder, so the run's are put back after it.
_BASHRC = "; ".join(
    [
        "_muster_saved=$(export -p) _muster_folder=$PWD",
        "if [[ -r ~/.bashrc ]]; then source ~/.bashrc; fi",
        "_muster_path=$PATH",
        'eval "$_muster_saved" 2>/dev/null',
        'cd "$_muster_folder"',
        'PATH=$PATH:$_muster_path PS1="${MUSTER_NAME:+($MUSTER_NAME) }$PS1"',
        'unset "${!_muster_@}"',
    ]
)
_INTERACTIVE_SHELL = [*_BASH, 'exec bash --rcfile <(printf %s "$0")', _BASHRC]

# With --overlap the step shares the job's CPUs, memory and GPUs, and does not wait for them.
_SRUN = ("srun", "--overlap", "--nodes=1", "--ntasks=1", "--mpi=none", "--propagate=NONE", "--quiet")


def has_container(state: NodeState) -> bool:
    """Whether Muster itself started the run in an image. The state of release 0.1.0 does not describe its job."""
    return "job" in state["run"] and bool(state["run"]["job"]["image"]) and not state["slurm_job"]


@dataclass(frozen=True, kw_only=True)
class Target:
    """One place for a command to run."""

    node: str
    host: str  # the one that Ansible connects to: the node itself, or Slurm's login node
    rank: int | None = None
    status: NodeStatus | None = None  # without a run, the command starts in the login's home
    slurm_job: str | None = None  # the command becomes a step of this job

    def argv(self, line: str | None, srun_options: list[str]) -> list[str]:
        """What to run on `host` for a shell line, or without one, for an interactive shell."""
        argv = _INTERACTIVE_SHELL if line is None else [*_BASH, "--", line]
        if not self.status:
            return [*_BASH, 'cd && exec "$@"', "bash", *argv]
        state, rank = self.status["state"], "" if self.rank is None else str(self.rank)
        script = f"{self.status['folder']}/environment.sh"
        argv = [*_BASH, _ENTER, script, state["workdir"], state["environment"], rank, *argv]
        if self.slurm_job:
            stored = str(PurePosixPath(self.status["folder"]).with_name(BATCH) / login_shell.FILE)
            step = [*_SRUN, f"--jobid={self.slurm_job}", f"--nodelist={self.node}", *srun_options, *argv]
            return [*_BASH, 'if [[ -e $0 ]]; then source "$0"; fi; exec "$@"', stored, *step]
        if has_container(state):
            return ["bash", f"{self.status['folder']}/{CONTAINER_SCRIPT}", *argv]
        return argv


@dataclass(frozen=True)
class TargetChoice:
    targets: list[Target]  # in rank order
    unreachable: list[str] = field(default_factory=list)  # nodes on which the command should run too
    note: str | None = None


def choose_targets(info: RunInfo | None, hosts: list[str], unreachable: list[str], asked: list[str]) -> TargetChoice:
    """`hosts` are the play's, with the `unreachable` ones. `asked` has names or ranks, and is empty for all nodes."""
    if not info:
        note = "The nodes have no runs, so this starts in the login's home and environment."
        found = [Target(node=host, host=host) for host in hosts if host not in unreachable]
        return _narrowed(TargetChoice(found, unreachable, note), hosts, asked)
    name, nodes = info.run["name"], list(dict.fromkeys([*info.run["nodes"], *info.nodes]))
    host, batch = next(iter(info.statuses.items()))
    job = batch["slurm"]
    if job and not (job["state"] == "RUNNING" and is_live(batch) and batch["members"]):
        note = f"{name} is not running on Slurm's nodes, so this starts on {host}, which shares its folder."
        return _narrowed(TargetChoice([Target(node=host, host=host, status=batch)], note=note), [host], asked)
    found = [
        Target(
            node=node,
            host=host,
            rank=status["state"]["node_rank"],
            status=status,
            slurm_job=job["job_id"] if job else None,
        )
        for node, (host, status) in info.nodes.items()
        if not job or node in info.run["nodes"]
    ]
    found.sort(key=lambda target: len(nodes) if target.rank is None else target.rank)
    nodes = [node for node in nodes if node in info.run["nodes"] or not job]
    others = [] if job or asked else [host for host in hosts if host not in {*info.nodes, *unreachable}]
    left_out = f"{name} is not on {listed(others)}, so nothing runs there." if others else None
    return _narrowed(TargetChoice(found, [node for node in nodes if node in unreachable], left_out), nodes, asked)


def _narrowed(choice: TargetChoice, nodes: list[str], asked: list[str]) -> TargetChoice:
    if not asked:
        return choice
    by_rank = {str(rank): node for rank, node in enumerate(nodes)}
    by_rank |= {str(target.rank): target.node for target in choice.targets}
    wanted = {word if word in nodes else by_rank.get(word, word) for word in asked}
    known = [*(target.node for target in choice.targets), *choice.unreachable]
    if unknown := sorted(wanted.difference(known)):
        refusal = f"There is no node {listed(unknown)} to run on. Choose from {listed(known, 20)}."
        raise MusterError(" ".join(filter(None, [refusal, choice.note])))
    return TargetChoice(
        [target for target in choice.targets if target.node in wanted],
        [node for node in choice.unreachable if node in wanted],
        choice.note,
    )


def container_options(sbatch_file: str) -> list[str]:
    """The options with which a job's own srun starts its container, if it has one."""
    srun = sbatch_file.rpartition("\nsrun ")[2]
    words = [word for word in shlex.split(srun) if word.startswith(("--container-", "--no-container-"))]
    return [word for word in words if not word.startswith("--container-save")]
