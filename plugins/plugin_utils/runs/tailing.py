"""Follow many nodes' logs from one task.

A task for each host would follow only as many as there are forks. So this one opens the hosts' connections itself,
in processes of its own, since connection plugins are not made for threads.
"""

import multiprocessing
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

from ...module_utils.common.errors import MusterError
from ...module_utils.common.run_model import Ending
from ...module_utils.operations.control import OutputChunk
from ...module_utils.runs.log_index import NOTES
from ..ansible_ext.action import NodeAction
from .launcher_noise import NoiseFilter
from .log_lines import POLL_BYTES, LineReader, LogLine, OpenLine
from .ranks import RankRanges

MAX_READERS = 32
MAX_FAILURES = 3


@dataclass
class Tail:
    host: str  # the node itself, or a login node
    node: str
    folder: str
    run_id: str
    ranks: RankRanges | None
    reader: LineReader = field(default_factory=LineReader)
    noise: NoiseFilter = field(default_factory=lambda: NoiseFilter(hide_exits=False))
    allocation: int = 0  # of a Slurm job. The next one has other nodes, and gets new tails.
    over: bool = False
    ending: Ending | None = None
    failures: int = 0

    def request(self, newest: int, most_wait: float = 0) -> dict[str, Any]:
        wait = {"until": "output", "least": 1, "most": most_wait}
        place = {"folder": self.folder, "run_id": self.run_id, "offset": self.reader.offset}
        return {**place, "newest": newest, "ranks": self.ranks, "wait": wait, "brief": True}

    def take(self, chunk: OutputChunk | None) -> list[LogLine]:
        if chunk and chunk["status"]["state"].get("allocation", 0) > self.allocation:
            chunk = None
        self.over = chunk is None or not chunk["status"]["supervised"]
        self.ending = chunk["status"]["state"]["ending"] if chunk else None
        return self.noise.apply(self.reader.lines(chunk, last=self.over)) if chunk else []


def follow_all(
    action: NodeAction, tails: list[Tail], show: Callable[[str, list[LogLine], list[OpenLine]], None]
) -> Ending | None:
    """Returns when the run has ended on every node that still answers, with the end that they know best."""
    endings = [tail.ending for tail in tails]
    pipes: list[Any] = []
    for index in range(min(len(tails), MAX_READERS)):
        reader, writer = multiprocessing.Pipe(duplex=False)
        args = (action, tails[index::MAX_READERS], writer, os.getpid())
        multiprocessing.get_context("fork").Process(target=_read, args=args, daemon=True).start()
        writer.close()
        pipes.append(reader)
    while pipes:
        action.end_if_orphaned()
        ready: list[Any] = wait(pipes, timeout=1)
        for pipe in ready:
            try:
                *news, ending = pipe.recv()
            except EOFError:
                pipes.remove(pipe)
            else:
                show(*news)
                endings += [ending] if ending else []
    return max(filter(None, endings), key=lambda ending: ending["agreed"], default=None)


def _read(action: NodeAction, tails: list[Tail], out: Connection, parent: int) -> None:
    actions = {tail.node: action.for_host(tail.host) for tail in tails}
    while (tails := [tail for tail in tails if not tail.over]) and os.getppid() == parent:
        for tail in tails:
            request = tail.request(POLL_BYTES, most_wait=5 if len(tails) == 1 else 0)
            try:
                lines = tail.take(actions[tail.node].call("run_output", request, timeout=35)["chunk"])
                tail.failures = 0
            except MusterError as error:
                tail.failures += 1
                tail.over = tail.failures >= MAX_FAILURES
                lines = [LogLine(NOTES, f"[no longer followed: {error}]")] if tail.over else []
            out.send((tail.node, lines, [] if tail.over else tail.reader.open_lines(), tail.ending))
        time.sleep(0.1 if len(tails) == 1 else 1)
