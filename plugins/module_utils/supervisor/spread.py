"""Copy parts to the nodes that want them, so that no node uploads much more than the others."""

from __future__ import annotations

import asyncio
from collections import defaultdict

from .peer import CallFailed, Peer


async def spread(holders: dict[str, list[Peer]], wanted: dict[str, list[Peer]]) -> list[CallFailed]:
    """A node that has received a part passes it on, so its copies double with each round. Returns what failed."""
    downloads: dict[Peer, asyncio.Lock] = defaultdict(asyncio.Lock)
    failed: list[CallFailed] = []

    async def pass_on(part: str, source: Peer, waiting: list[Peer]) -> None:
        helpers = []
        while waiting and not source.lost:
            target = waiting.pop()
            async with downloads[target]:
                answer = await target.call("pull", part=part, source=source.introduction["source"])
            if isinstance(answer, CallFailed):
                failed.append(answer)
                if not target.lost:
                    await source.call("verify", part=part)  # a damaged copy is not offered again
            else:
                helpers.append(asyncio.ensure_future(pass_on(part, target, waiting)))
        await asyncio.gather(*helpers)

    rounds = []
    queues = {}
    for index, (part, peers) in enumerate(wanted.items()):
        have = set(holders[part])
        turned = peers[index % len(peers) :] + peers[: index % len(peers)] if peers else []  # not all at one door
        queues[part] = [peer for peer in reversed(turned) if peer not in have]
        rounds += [pass_on(part, source, queues[part]) for source in holders[part]]
    await asyncio.gather(*rounds)
    return failed + [CallFailed(peer, "the nodes with a copy are lost") for queue in queues.values() for peer in queue]
