"""The supervisor's entry point: `python -m muster_node.supervisor.main RUN_FOLDER HEARTBEAT_FD`.

It reads its spec on stdin. It answers on stdout, with one line that says whether it is up, and then closes it.
"""

from __future__ import annotations

import sys

if __name__ == "__main__":
    sys.modules["ssl"] = None  # type: ignore[assignment]  # asyncio works without it, in 1 MB less memory

import asyncio
import json
import os
import resource
import signal
import socket
from pathlib import Path

from ..common import processes
from ..common.run_model import SupervisorSpec
from ..slurm import signals
from . import trace, watchdog
from .follower import Follower
from .leader import Leader
from .node_agent import NodeAgent


async def lead(spec: SupervisorSpec, folder: Path, follower: Follower) -> Leader:
    """Make this node's supervisor the leader too."""
    leader = Leader(spec, folder, follower.node.report, follower.node.output)
    await leader.membership.listen()
    for link, end in zip((follower.channel, leader.membership.head.channel), socket.socketpair()):
        follower.spawn(link.serve(*await asyncio.open_connection(sock=end)))
    return leader


def send_heartbeats(pipe: int, peer_timeout: float) -> None:
    """Runs on the event loop, so that the guard also notices a loop that is blocked."""
    watchdog.send_heartbeat(pipe, peer_timeout)
    interval = watchdog.heartbeat_interval(peer_timeout)
    asyncio.get_running_loop().call_later(interval, send_heartbeats, pipe, peer_timeout)


async def supervise(spec: SupervisorSpec, folder: Path, guard_pipe: int) -> None:
    loop = asyncio.get_running_loop()
    trace.start(folder)
    try:
        follower = Follower(spec, lambda tell: NodeAgent(spec, folder, tell))
        leader = await lead(spec, folder, follower) if spec["node"] == spec["run"]["nodes"][0] else None
        loop.add_signal_handler(signal.SIGTERM, follower.stop)
        loop.add_signal_handler(signal.SIGUSR1, leader.controller_attached if leader else lambda: None)
        if spec["allocation"]:
            loop.add_signal_handler(signals.SENT_TO_TASK, follower.stop_for_slurm, False)
            loop.add_signal_handler(signals.SENT_TO_ALL, follower.stop_for_slurm, True)
        follower.node.begin()
    except OSError as error:
        _answer(str(error))
        os._exit(1)
    send_heartbeats(guard_pipe, spec["limits"]["peer_timeout"])
    _answer("up")
    work = [asyncio.ensure_future(follower.run()), *([asyncio.ensure_future(leader.run())] if leader else [])]
    for done in (await asyncio.wait(work, return_when=asyncio.FIRST_COMPLETED))[0]:
        done.result()
    os._exit(0)  # threads may be stuck on a dead disk or a dead peer, and the state has been written


def _answer(text: str) -> None:
    print(text, flush=True)
    os.dup2(2, 1)


def main() -> None:
    processes.adopt_orphans()
    os.environ.pop("RANK", None)  # the login's would make each of our children look like a worker
    __, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # node 0 holds one connection per node
    guard_pipe = int(sys.argv[2])
    os.set_inheritable(guard_pipe, False)
    os.set_blocking(guard_pipe, False)
    asyncio.run(supervise(json.load(sys.stdin.buffer), Path(sys.argv[1]), guard_pipe))


if __name__ == "__main__":
    main()
