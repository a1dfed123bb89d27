"""Keep torchrun from passing SIGTERM on to its workers, which get it from Slurm or from the supervisor.

A torchrun without --signals-to-handle replaces this handler with its own.
"""

import os
import signal


def install() -> None:
    del os.environ["MUSTER_TORCHRUN"]  # this hook is not for the workers
    os.environ.setdefault("PET_SIGNALS_TO_HANDLE", "SIGINT,SIGHUP,SIGQUIT")
    signal.signal(signal.SIGTERM, _exit_unless_workers_run)


def _exit_unless_workers_run(number: int, frame: object) -> None:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
