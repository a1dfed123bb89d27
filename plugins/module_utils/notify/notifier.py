"""The process that posts a run's notifications: `python -m muster_node.notify.notifier RUN_FOLDER`.

It runs beside the supervisor, so that it outlives a killed one and a slow webhook holds up no job. It reads lines
of JSON on stdin: its configuration, and then the supervisor's events.

Node 0's notifier posts everything. A few other nodes have one too, in case node 0 is lost. They then ask each other,
and only the first that still answers posts the end.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import time
from asyncio import StreamReader, StreamWriter
from pathlib import Path
from typing import Any

from ..common.files import write_json
from ..common.run_model import Ending, RunState, StoredEnum, cause
from ..rpc import protocol
from ..runs import state
from ..runs.spawn import NotifierConfig
from . import webhook

RETRY_PAUSES = (1, 3, 9)
ASK_TIMEOUT = 3


class NotifierPhase(StoredEnum):
    LIVE = "live"  # its node still takes part in the job
    ALONE = "alone"  # its node has lost node 0
    POSTING = "posting"  # the end


class Notifier:
    def __init__(self, config: NotifierConfig, folder: Path) -> None:
        self._config = config
        self._folder = folder
        self._phase = NotifierPhase.LIVE
        self._others: dict[int, list[Any]] | None = None  # address and port by node rank, once node 0 has sent them
        self._end_is_posted = False
        self._posts: list[asyncio.Future[None]] = []

    async def run(self) -> None:
        await protocol.listen(socket.socket(fileno=self._config["listener"]), self._config["token"], self._answer)
        ending, is_ours = await self._read_events()
        if ending and (is_ours or await self._is_first_survivor()):
            await self._post_end(ending)
        await asyncio.gather(*self._posts)

    async def _read_events(self) -> tuple[Ending | None, bool]:
        """Returns the end that is to be posted, if any, and whether this node is sure to be the one to post it."""
        config, is_head = self._config, self._config["node_rank"] == 0
        while line := await asyncio.to_thread(sys.stdin.buffer.readline):
            event = json.loads(line)
            if event["event"] == "notifiers":
                self._others = {rank: place for rank, *place in event["places"] if rank != config["node_rank"]}
            elif event["event"] == "restart":
                body = webhook.restart_body(config["name"], config["id"], event["restart"])
                self._posts.append(asyncio.ensure_future(self._post(body)))
            elif event["event"] == "requeue":
                return None, False
            elif is_head or event["event"] == "alone":
                return event["ending"], is_head
            else:
                return None, False
        return (self._stored_ending() if is_head else None), True

    def _stored_ending(self) -> Ending | None:
        """The end of a run whose supervisor and guard have exited without a word."""
        stored = state.load(self._folder)
        if not stored or stored["run"]["id"] != self._config["id"]:
            return None  # the supervisor never came up, and the controller has said so
        died = cause("supervisor_died", stored["node"], "Muster's supervisor was killed.", "Run status, then stop.")
        return stored["ending"] or {"state": RunState.LOST, "cause": died, "agreed": False}

    async def _is_first_survivor(self) -> bool:
        """Wait until no other notifier can post the end instead. False if one has, or if the job goes on."""
        self._phase = NotifierPhase.ALONE
        deadline = time.monotonic() + self._config["peer_timeout"] + 60
        while self._others is not None and time.monotonic() < deadline:
            phases = await self._ask_others(posted=False)
            if self._end_is_posted or phases.get(0) == NotifierPhase.LIVE:
                return False
            if all(rank > self._config["node_rank"] and phase == NotifierPhase.ALONE for rank, phase in phases.items()):
                return True
            await asyncio.sleep(0.5)
        return False

    async def _post_end(self, ending: Ending) -> None:
        self._phase = NotifierPhase.POSTING
        stored = state.load(self._folder)
        started = stored and stored["summary"] and stored["summary"]["started"]
        seconds = time.time() - started if started else None
        await self._post(webhook.end_body(self._config["name"], self._config["id"], ending, seconds))
        await self._ask_others(posted=True)

    async def _post(self, body: webhook.Body) -> None:
        for pause in (*RETRY_PAUSES, None):
            failure = await asyncio.to_thread(webhook.post, self._config["url"], body)
            self._record(failure)
            if failure is None or not failure.may_pass or pause is None:
                return
            await asyncio.sleep(pause)

    def _record(self, failure: webhook.PostFailure | None) -> None:
        """Leave the result of the last try where `status` finds it."""
        warning = failure and f"The last post to launch_notify_url failed: {failure.reason}."
        if self._folder.is_dir():  # `clean` may have removed the run
            with contextlib.suppress(OSError):
                write_json(self._folder / state.NOTIFY_RESULT, {"id": self._config["id"], "warning": warning})

    async def _ask_others(self, posted: bool) -> dict[int, str]:
        """The phase of each notifier that answers, by node rank."""

        async def ask(address: str, port: int) -> str:
            reader, writer = await protocol.dial(address, port, self._config["token"], "notifier", ASK_TIMEOUT)
            with contextlib.closing(writer):
                writer.write(protocol.frame({"posted": posted}))
                return (await protocol.receive(reader))["phase"]

        others = self._others or {}
        questions = (asyncio.wait_for(ask(*place), ASK_TIMEOUT) for place in others.values())
        answers = await asyncio.gather(*questions, return_exceptions=True)
        return {rank: answer for rank, answer in zip(others, answers) if isinstance(answer, str)}

    async def _answer(self, name: str, reader: StreamReader, writer: StreamWriter) -> None:
        if (await protocol.receive(reader))["posted"]:
            self._end_is_posted = True
        writer.write(protocol.frame({"phase": self._phase}))


def main(folder: Path) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):  # Slurm and a shutdown signal every process
        signal.signal(number, signal.SIG_IGN)
    config: NotifierConfig = json.loads(sys.stdin.buffer.readline())
    os.environ.update(config["environment"])
    asyncio.run(Notifier(config, folder).run())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
