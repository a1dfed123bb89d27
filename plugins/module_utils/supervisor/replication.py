"""Replicate checkpoint files between nodes, and balance the uploads among them."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from typing import Any

from .peer import CallFailed, Peer


async def replicate(holders: dict[str, list[Peer]], wanted: dict[str, list[Peer]], **options: Any) -> list[CallFailed]:
    """A node that has received a part passes it on, so its copies double with each round. Returns what failed."""
    downloads: dict[Peer, asyncio.Lock] = defaultdict(asyncio.Lock)
    failed: list[CallFailed] = []

    async def pass_on(part: str, source: Peer, waiting: list[Peer]) -> None:
        if source.lost or not waiting:
            return
        target = waiting.pop()
        async with downloads[target]:
            answer = await target.call("pull", part=part, source=source.registration["source"], **options)
        senders = [source]
        if isinstance(answer, CallFailed):
            failed.append(answer)
            if options.get("restoring") and not target.lost:
                await source.call("verify", part=part)  # a damaged copy is not offered again
        else:
            senders.append(target)
        await asyncio.gather(*(pass_on(part, sender, waiting) for sender in senders))

    rounds = []
    queues = {}
    for index, (part, peers) in enumerate(wanted.items()):
        have, first = set(holders[part]), index % max(len(peers), 1)
        rotated = peers[first:] + peers[:first]  # so that the parts do not all go to one node first
        queues[part] = [peer for peer in reversed(rotated) if peer not in have]
        rounds += [pass_on(part, source, queues[part]) for source in holders[part]]
    await asyncio.gather(*rounds)
    return failed + [CallFailed(peer, "the nodes with a copy are lost") for queue in queues.values() for peer in queue]
