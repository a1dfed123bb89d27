"""The table of launchers. Each row has a template, `roles/launch/templates/<name>.sh.j2`."""

from dataclasses import dataclass
from enum import Enum, auto

from ...module_utils.common.run_model import LauncherSpec


class WorkerExits(Enum):
    """How the supervisor learns a worker's exit code."""

    WATCHED = auto()  # it finds the processes that have RANK, and watches them
    REPORTED = auto()  # the template appends "RANK CODE" to the file in MUSTER_EXITS
    IGNORED = auto()  # only the command's own code counts, since the user's shell line may handle a failure


@dataclass(frozen=True, kw_only=True)
class Launcher:
    name: str
    exits: WorkerExits = WorkerExits.WATCHED
    has_worker_script: bool = False  # it starts worker.sh, from the template `<name>_worker.sh.j2`
    takes_args: bool = True  # launch_launcher_args
    can_preload: bool = False
    slow_import: str | None = None  # a module of the launcher that is imported only once for a job that may restart
    needs_equal_workers: bool = False  # on all nodes
    needs_mpi: bool = False
    needs_hostfile: bool = False
    central: bool = False  # node 0's command starts the workers of all nodes, and ends them

    def spec(self, workers: int, has_checkpoints: bool) -> LauncherSpec:
        """What the supervisor needs to know. It also watches a shell line's workers if they may save on SIGTERM."""
        watches = self.exits is WorkerExits.WATCHED or (self.exits is WorkerExits.IGNORED and has_checkpoints)
        return {
            "watched": workers if watches else 0,
            "reporting": workers if self.exits is WorkerExits.REPORTED else 0,
            "strict": self.exits is not WorkerExits.IGNORED,
            "central": self.central,
            "needs_hostfile": self.needs_hostfile,
        }


# The choices of launch_launcher.
LAUNCHERS = {
    launcher.name: launcher
    for launcher in (
        Launcher(name="torchrun", slow_import="torch.distributed.launcher.api"),
        Launcher(name="direct", exits=WorkerExits.REPORTED, takes_args=False, can_preload=True),
        Launcher(name="accelerate", has_worker_script=True, needs_equal_workers=True),
        Launcher(
            name="mpirun",
            exits=WorkerExits.REPORTED,
            has_worker_script=True,
            needs_mpi=True,
            needs_hostfile=True,
            central=True,
        ),
    )
}

# For launch_command and launch_task.
COMMAND = Launcher(name="command", exits=WorkerExits.IGNORED, takes_args=False, needs_hostfile=True)
