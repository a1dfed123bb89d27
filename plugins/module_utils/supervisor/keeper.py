"""Node 0's part in checkpoints: it says when one is finished, where its copies go, and which one to resume from."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from typing import Any

from ..checkpoints.store import SNAPSHOT_VERSION, Snapshot, newest_first
from .peer import CallFailed, Peer, call_all, failures
from .spread import spread

COPIES = 2  # besides the writer's own
RESTORE_TRIES = 4  # each failed try removes a damaged copy
RETRY_PAUSE = 30


class Keeper:
    def __init__(
        self, folder: str, replicate: bool, warn: Callable[[str], None], announce: Callable[[Snapshot], None]
    ) -> None:
        self._folder = folder
        self._replicate = replicate
        self._warn = warn
        self._announce = announce
        self._number = 0
        self.kept: list[Snapshot] = []  # the newest, then the one to fall back on
        self._doubted: set[str] = set()
        self._copied: str | None = None  # the newest snapshot that would survive the loss of a node
        self._securing: asyncio.Future[None] | None = None

    @property
    def newest(self) -> Snapshot | None:
        return self.kept[0] if self.kept else None

    async def follow(self, seats: list[Peer]) -> None:
        """Take a snapshot of each checkpoint as it is finished. Cancelled at the first sign of trouble."""
        while True:
            await asyncio.sleep(0.1)
            pulses = [peer.link.pulse for peer in seats]
            if all(pulse.get("quiet") for pulse in pulses) and any(pulse["unsaved"] for pulse in pulses):
                failed = isinstance(await self.take(seats, running=True), CallFailed)
                await asyncio.sleep(RETRY_PAUSE if failed else 0.5)

    async def take_at_rest(self, seats: list[Peer], only: list[Peer] | None = None) -> CallFailed | None:
        """With no job running. A network filesystem may still show a folder changing for a moment."""
        for _ in range(RESTORE_TRIES):
            if outcome := await self.take(seats, running=False, only=only):
                return outcome if isinstance(outcome, CallFailed) else None
            await asyncio.sleep(1)
        self._warn("The checkpoint folder still changes although the job is not running, so no snapshot was taken.")
        return CallFailed(seats[0], "its checkpoint folder keeps changing")

    async def take(self, seats: list[Peer], running: bool, only: list[Peer] | None = None) -> bool | CallFailed:
        """Returns whether the folder was quiet, or why a node could not store its part."""
        number = self._number + 1
        writers = set(_owners(seats)).intersection(only or seats)
        left_out = sorted({name for peer in seats for name in peer.link.pulse.get("left_out", ())})[:1024]
        answers = await asyncio.gather(
            *[
                peer.call("take", number=number, copy=peer in writers, running=running, left_out=left_out)
                for peer in seats
            ]
        )
        for failure in failures(answers):
            if not failure.peer.lost:
                self._warn(f"{failure.peer.name} could not keep a copy of the checkpoint: {failure}")
            return failure
        if not all(answer["quiet"] for answer in answers):
            return False
        parts = {str(rank): answer["part"] for rank, answer in enumerate(answers) if answer["part"]}
        nothing = not parts or all(answer["settings_only"] for answer in answers)
        if nothing or (self.newest and self.newest["parts"] == parts):
            await call_all(seats, "unchanged")
            return True
        snapshot: Snapshot = {
            "format_version": SNAPSHOT_VERSION,
            "id": f"{number:06d}-{os.urandom(3).hex()}",
            "number": number,
            "created": time.time(),
            "folder": self._folder,
            "parts": parts,
            "rejected": False,
        }
        self._number = number
        self.kept = [snapshot, *self.kept[:1]]
        self._securing = asyncio.ensure_future(self._secure(snapshot, seats))
        await self.settle()
        return True

    async def settle(self) -> None:
        """Wait for the copies that are under way. They go on when `follow` is cancelled."""
        if self._securing:
            await asyncio.shield(self._securing)

    async def _secure(self, snapshot: Snapshot, seats: list[Peer]) -> None:
        await call_all(seats, "commit", snapshot=snapshot, taken=True)
        if not self._replicate or await self._copy(snapshot, seats):
            self._copied = snapshot["id"]
        self._announce(snapshot)
        if self.newest is snapshot:
            await call_all(seats, "prune", keep=[*(each["id"] for each in self.kept), *filter(None, [self._copied])])

    async def _copy(self, snapshot: Snapshot, seats: list[Peer]) -> bool:
        holders: dict[str, list[Peer]] = {}
        wanted: dict[str, list[Peer]] = {}
        for rank, part in snapshot["parts"].items():
            holders.setdefault(part, []).append(seats[int(rank)])
            wanted[part] = [seats[(int(rank) + step) % len(seats)] for step in range(1, min(COPIES + 1, len(seats)))]
        failed = await spread(holders, wanted)
        for failure in failed[:1]:
            self._warn(f"A checkpoint could not be copied to {failure.peer.name}: {failure}")
        return not failed

    async def doubt(self, seats: list[Peer], for_good: bool) -> bool:
        """Resuming from the newest snapshot failed. Returns whether there is an older one to try."""
        if len(self.kept) < 2 or self.kept[1]["id"] in self._doubted:
            self._doubted.clear()  # both failed alike, so the fault is not theirs
            for snapshot in self.kept[1:]:
                await call_all(seats, "commit", snapshot={**snapshot, "rejected": False}, taken=False)
            return False
        self._doubted.add(self.kept[0]["id"])
        self._warn(f"The job failed after resuming from checkpoint {self.kept[0]['number']}; the older one is next.")
        if for_good:
            await call_all(seats, "commit", snapshot={**self.kept[0], "rejected": True}, taken=False)
        return True

    async def restore(self, seats: list[Peer], others: list[Peer], first: bool) -> CallFailed | None:
        """Give every seat the newest whole snapshot, or an empty folder. `others` may hold copies too."""
        failed: list[CallFailed] = []
        for _ in range(RESTORE_TRIES):
            peers = [peer for peer in [*seats, *others] if not peer.lost]
            answers = dict(zip(peers, await call_all(peers, "holdings")))
            holdings = {peer: answer for peer, answer in answers.items() if not isinstance(answer, CallFailed)}
            holders, partial = self._choose(holdings)
            given = {peer: number for peer in seats if (number := holdings.get(peer, {}).get("given")) is not None}
            if first and given and (not self.kept or max(given.values()) > self._number) and not partial:
                self._number = max(self._number, max(given.values()) - 1)
                failure = await self.take_at_rest(seats, only=list(given))
                return failure or await self.restore(seats, others, first=False)
            if first and partial and not self.kept:  # a new start would go on to prune what is left of it
                return CallFailed(seats[0], f"{partial}. Add the nodes that had them, or use another launch_name")
            if partial:
                instead = f"Checkpoint {self.kept[0]['number']} is used" if self.kept else "The job starts anew"
                self._warn(f"{partial[0].upper()}{partial[1:]}. {instead}.")
            failed = await self._distribute(seats, holders)
            if not failed:
                self._copied = self.kept[0]["id"] if self.kept else None
                return None
        return failed[0]

    def _choose(self, holdings: dict[Peer, Any]) -> tuple[dict[str, list[Peer]], str | None]:
        """Sets `kept`. Returns who holds each part, and what the newest snapshot lacks, if anything."""
        known: dict[str, Snapshot] = {}
        holders: dict[str, list[Peer]] = {}
        for peer, holding in holdings.items():
            for part in holding["parts"]:
                holders.setdefault(part, []).append(peer)
            for snapshot in holding["snapshots"]:
                self._number = max(self._number, snapshot["number"])
                if snapshot["folder"] == self._folder and (snapshot["id"] not in known or snapshot["rejected"]):
                    known[snapshot["id"]] = snapshot
        ranked = sorted(newest_first(known.values()), key=lambda each: each["id"] in self._doubted)
        self.kept = [each for each in ranked if all(part in holders for part in each["parts"].values())][:2]
        if not ranked or ranked[0] is self.newest:
            return holders, None
        absent = ", ".join(rank for rank, part in ranked[0]["parts"].items() if part not in holders)
        # With no part of it here, there is nothing that a new start could destroy.
        if not self.kept and not holders:
            self._warn(f"These nodes hold no copy of checkpoint {ranked[0]['number']}.")
            return holders, None
        return holders, f"these nodes lack the files of checkpoint {ranked[0]['number']} from node rank {absent}"

    async def _distribute(self, seats: list[Peer], holders: dict[str, list[Peer]]) -> list[CallFailed]:
        snapshot, owners = self.newest, _owners(seats)
        ranks: dict[Peer, list[int]] = {owner: [] for owner in owners}
        if snapshot:
            await call_all(seats, "commit", snapshot=snapshot, taken=False)
            if failed := await spread(holders, {part: list(ranks) for part in snapshot["parts"].values()}):
                return failed
            for rank in map(int, snapshot["parts"]):
                ranks[owners[rank] if rank < len(seats) else seats[0]].append(rank)
        return failures(
            await asyncio.gather(
                *[peer.call("restore", snapshot=snapshot, own_ranks=own) for peer, own in ranks.items()]
            )
        )


def _owners(seats: list[Peer]) -> list[Peer]:
    """For each seat, the node that looks after its checkpoint folder: the first of those that share it."""
    first: dict[str, Peer] = {}
    return [first.setdefault(peer.introduction["folder"], peer) for peer in seats]
