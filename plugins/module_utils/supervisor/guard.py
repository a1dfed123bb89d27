"""The supervisor's parent. If the supervisor dies or freezes, this process ends the job and records why."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path

from ..common import processes
from . import watchdog


def main(folder: Path) -> None:
    processes.adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which the job would inherit
    package = __package__.partition(".")[0]
    heartbeats, supervisor_end = os.pipe()
    os.set_inheritable(supervisor_end, True)
    command = [sys.executable, "-E", "-S", "-m", f"{package}.supervisor.main", str(folder), str(supervisor_end)]
    supervisor = os.posix_spawn(sys.executable, command, os.environ)
    for descriptor in (0, 1, supervisor_end):
        os.close(descriptor)

    # Imported now, since a full disk or a cleaned home could stop it later.
    from ..common.run_model import cause
    from ..runs import state

    max_grace = float("inf")
    if peer_timeout := watchdog.watch(heartbeats):
        os.kill(supervisor, signal.SIGKILL)
        silence = watchdog.silence_limit(peer_timeout)
        max_grace = (peer_timeout - silence) / 2
        how = f"was frozen for {silence:g} s, so its guard killed it"
        advice = (
            "Look for a SIGSTOP, a debugger, heavy swapping or a hung file system on the node, then run the job again. "
            "To allow longer pauses, raise launch_peer_timeout."
        )
    else:
        status = os.waitpid(supervisor, 0)[1]
        how = f"was killed by signal {os.WTERMSIG(status)}" if os.WIFSIGNALED(status) else "crashed"
        advice = f"Look for the cause in the node's kernel log and in {folder}/supervisor.log, then run the job again."
    found = state.load(folder)
    ours = found if found and found["guard"]["pid"] == os.getpid() else None
    processes.terminate(
        lambda: processes.descendants([os.getpid()]), min(ours["limits"]["grace"], max_grace) if ours else 0
    )
    if ours and ours["ending"] is None:
        died = cause("supervisor_died", ours["node"], f"Muster's supervisor {how}.", advice)
        ours["ending"] = {"state": "lost", "cause": died, "agreed": False}
        state.save(folder, ours)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
