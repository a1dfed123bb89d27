"""Copy blobs between nodes. A request names a digest, so it can reach nothing outside the run's store."""

from __future__ import annotations

import asyncio
import os
from asyncio import StreamReader, StreamWriter

from ..blobs import CHUNK, Blobs
from ..errors import Refusal
from ..supervisor import wire
from .store import Store


async def serve(blobs: Blobs, reader: StreamReader, writer: StreamWriter) -> None:
    while True:
        request = await wire.receive(reader, wire.GREETING_LIMIT)
        try:
            source = await asyncio.to_thread(open, blobs.path(str(request.get("digest"))), "rb")
        except (Refusal, OSError):
            writer.write(wire.frame({"size": None}))
            continue
        with source:
            writer.write(wire.frame({"size": os.fstat(source.fileno()).st_size}))
            while chunk := await asyncio.to_thread(source.read, CHUNK):
                writer.write(chunk)
                await writer.drain()


class _Download:
    """Lets a thread that writes to the disk read one blob from the event loop's connection."""

    def __init__(self, reader: StreamReader, size: int, timeout: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._reader, self._left, self._timeout = reader, size, timeout

    def read(self, size: int) -> bytes:
        size = min(size, self._left)
        self._left -= size
        piece = asyncio.wait_for(self._reader.readexactly(size), self._timeout)
        return asyncio.run_coroutine_threadsafe(piece, self._loop).result()


async def pull(store: Store, part: str, source: tuple[str, int], token: str, node: str, timeout: float) -> None:
    """Fetch what the store lacks of a part. On a shared filesystem that is nothing."""
    missing = await asyncio.to_thread(store.missing, part)
    if not missing:
        return
    reader, writer = await wire.dial(*source, token, node, timeout)
    try:
        while missing:
            for digest in missing:
                writer.write(wire.frame({"digest": digest}))
                size = (await asyncio.wait_for(wire.receive(reader), timeout))["size"]
                if size is None:
                    raise Refusal("the other node no longer has its copy")
                await asyncio.to_thread(store.check_room, size)
                await asyncio.to_thread(store.blobs.add, _Download(reader, size, timeout), digest)
            missing = await asyncio.to_thread(store.missing, part)
    finally:
        writer.close()
