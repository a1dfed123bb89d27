"""Accept the nodes' connections on node 0, and detect lost nodes by their heartbeats."""

from __future__ import annotations

import asyncio
import time
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable

from ..common.ports import listen
from ..common.run_model import Cause, RunState, SupervisorSpec
from ..rpc import protocol
from ..rpc.channel import heartbeat_interval
from ..rpc.protocol import Message
from . import failure_causes
from .peer import Peer
from .trace import logger

# A healthy node whose connection was closed reconnects well within this time.
REDIAL_TIMEOUT = 2


class Membership:
    def __init__(self, spec: SupervisorSpec, on_event: Callable[[Peer, Message], None]) -> None:
        self._spec = spec
        self._on_event = on_event
        self.interval = heartbeat_interval(spec["run"], spec["limits"])
        self.timeout = spec["limits"]["peer_timeout"]
        self.peers = {name: Peer(name, on_event) for name in spec["run"]["nodes"]}
        self.head = self.peers[spec["node"]]
        self.losses: dict[Peer, Cause] = {}

    async def listen(self) -> int:
        """Returns the port."""
        spec = self._spec
        listener = listen(spec["head_address"], spec["head_port"])
        self._server = await protocol.listen(listener, spec["token"], self._admit)
        return listener.getsockname()[1]

    async def _admit(self, name: str, reader: StreamReader, writer: StreamWriter) -> None:
        if peer := self.peers.get(name):
            if peer.channel.last_received is None:
                self._on_event(peer, {"event": "joined"})
            else:
                logger.info("%s has reconnected after %.1f s", peer.name, peer.channel.silence)
            await peer.channel.serve(reader, writer, close_older=True)

    async def watch(self) -> None:
        while True:
            present = [peer for peer in self.peers.values() if not peer.lost]
            for peer in present:
                peer.channel.send_heartbeat({})
            others = [peer for peer in present if peer is not self.head]
            for peer in others:
                if peer.channel.closed_at and time.monotonic() - peer.channel.closed_at > max(
                    REDIAL_TIMEOUT, 2 * self.interval
                ):
                    self._lose(peer, failure_causes.supervisor_gone(peer.name))
                elif peer.channel.silence > self.timeout:
                    alone = len(others) > 1 and all(other.channel.silence > self.timeout / 2 for other in others)
                    silent = failure_causes.silent(peer.name, self.head.name, self.timeout)
                    self._lose(peer, failure_causes.cut_off(self.head.name) if alone else silent)
            await asyncio.sleep(self.interval)

    def _lose(self, peer: Peer, cause: Cause) -> None:
        logger.info("%s is lost after %.1f s without a heartbeat", peer.name, peer.channel.silence)
        self.losses[peer] = cause
        peer.give_up(cause["evidence"])
        # If the node reconnects, it gets this call first.
        peer.call("end", ending={"state": RunState.LOST, "cause": cause, "agreed": False}, finished=False)
        self._on_event(peer, {"event": "lost"})

    def forget_absent(self) -> None:
        for peer in self.peers.values():
            if peer.channel.last_received is None:
                peer.give_up("it never joined")
