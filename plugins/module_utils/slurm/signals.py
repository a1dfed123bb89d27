"""Tell a supervisor that Slurm has sent SIGTERM, and whether its workers got that too.

proctrack/linuxproc signals every process of a step. proctrack/cgroup signals only the task, unless the site has
SignalChildrenProcesses=yes, and proctrack/pgid only the task's process group.
"""

from __future__ import annotations

import contextlib
import signal
import subprocess

# What the task sends to the supervisor.
SENT_TO_TASK = signal.SIGUSR2
SENT_TO_ALL = signal.SIGRTMIN

# How long Slurm may take to go through a step's processes, and to reach all nodes.
STEP_TIMEOUT = 0.3
JOB_TIMEOUT = 1.0


class SignalProbe:
    """An idle child in a session of its own, as workers are. It gets Slurm's SIGTERM exactly when they do."""

    def __init__(self) -> None:
        self._child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True)  # ends with this process

    def reach(self) -> int:
        """The signal for the supervisor, once this process has got SIGTERM."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(STEP_TIMEOUT)
        return SENT_TO_ALL if self._child.returncode == -signal.SIGTERM else SENT_TO_TASK
