"""The supervisor's parent. If the supervisor is killed, the job's processes fall to this one, which ends them."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path

from . import processes


def main(folder: Path) -> None:
    processes.adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which the job would inherit
    package = __package__.partition(".")[0]
    command = [sys.executable, "-E", "-S", "-m", f"{package}.supervisor.main", str(folder)]
    supervisor = os.posix_spawn(sys.executable, command, os.environ)
    os.close(0)
    os.close(1)

    # Imported now, since a full disk or a cleaned home could stop it later.
    from . import state
    from .model import cause

    pid = 0
    while pid != supervisor:
        pid, status = os.wait()
    found = state.load(folder)
    ours = found if found and found["guard"]["pid"] == os.getpid() else None
    processes.terminate(lambda: processes.below([os.getpid()]), ours["limits"]["grace"] if ours else 0)
    if ours and ours["ending"] is None:
        how = f"was killed by signal {os.WTERMSIG(status)}" if os.WIFSIGNALED(status) else "crashed"
        advice = f"Look for the cause in the node's kernel log and in {folder}/supervisor.log, then run the job again."
        died = cause("supervisor_died", ours["node"], f"Muster's supervisor {how}.", advice)
        ours["ending"] = {"state": "lost", "cause": died, "agreed": False}
        state.save(folder, ours)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
