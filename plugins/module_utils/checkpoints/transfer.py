"""Copy parts between nodes. A request names a part and one of its files, so it can reach no other file."""

from __future__ import annotations

import asyncio
import io
import shutil
from asyncio import StreamReader, StreamWriter
from collections.abc import Collection
from typing import IO, NamedTuple

from ..common import units
from ..common.errors import MusterError
from ..rpc import protocol
from ..storage.blobs import CHUNK, Blobs, Tree, encode_tree
from .store import Store

# Smaller files are written in batches, since a thread and an fsync for each would take longer than the data.
SMALL_FILE_SIZE = 256 << 10
BATCH_SIZE = 4 << 20


class Source(NamedTuple):
    address: str
    port: int
    token: str
    node: str  # the one that connects
    timeout: float


async def serve(store: Store, reader: StreamReader, writer: StreamWriter) -> None:
    """Send the part's tree, and then the files that the other node asks for."""
    part = str((await protocol.receive(reader, protocol.GREETING_LIMIT)).get("part"))
    try:
        tree = await asyncio.to_thread(store.tree, part)
    except (MusterError, OSError):
        writer.write(protocol.frame({"size": None}))
        return
    data = encode_tree(tree)
    writer.write(protocol.frame({"size": len(data)}) + data)
    paths = sorted(tree)
    for index in (await protocol.receive(reader))["files"]:
        try:
            source, size, chunk = await asyncio.to_thread(_open, store, tree, paths[index])
        except (OSError, LookupError):
            writer.write(protocol.frame({"size": None}))
            return
        with source:
            writer.write(protocol.frame({"size": size}))
            while chunk:
                writer.write(chunk)
                await writer.drain()
                size -= len(chunk)
                chunk = await asyncio.to_thread(source.read, min(CHUNK, size)) if size else b""
        if size:  # the job has begun to overwrite it
            return
    await writer.drain()


def _open(store: Store, tree: Tree, path: str) -> tuple[IO[bytes], int, bytes]:
    location, size = store.locate(path, tree[path]), tree[path]["size"]
    if location is None:
        raise FileNotFoundError(path)
    source = open(location, "rb")  # noqa: SIM115
    return source, size, source.read(min(CHUNK, size))


class _Download:
    """Lets a thread that writes to the disk read one file from the event loop's connection."""

    def __init__(self, reader: StreamReader, size: int, timeout: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._reader, self._left, self._timeout = reader, size, timeout

    def read(self, size: int) -> bytes:
        size = min(size, self._left)
        self._left -= size
        piece = asyncio.wait_for(self._reader.readexactly(size), self._timeout)
        return asyncio.run_coroutine_threadsafe(piece, self._loop).result()


async def pull(store: Store, part: str, source: Source, restoring: bool, expendable: Collection[str]) -> None:
    """Get what this node lacks of a part, as a copy to keep or as files for the checkpoint folder."""
    if await asyncio.to_thread(store.holds, part):
        return
    reader, writer = await protocol.dial(*source)

    async def next_size() -> int:
        size = (await asyncio.wait_for(protocol.receive(reader), source.timeout))["size"]
        if size is None:
            raise MusterError("the other node no longer has its copy")
        return size

    async def read(size: int) -> bytes:
        return await asyncio.wait_for(reader.readexactly(size), source.timeout)

    try:
        writer.write(protocol.frame({"part": part}))
        await asyncio.to_thread(store.receive_tree, part, await read(await next_size()))
        missing = await asyncio.to_thread(store.missing, part)
        await asyncio.to_thread(_check_room, store, missing, restoring, expendable)
        missing = await asyncio.to_thread(store.missing, part)  # a part that made room may have shared files with it
        wanted = [(index, missing[path]) for index, path in enumerate(sorted(store.tree(part))) if path in missing]
        writer.write(protocol.frame({"files": [index for index, __ in wanted]}))
        blobs = store.staging if restoring else store.blobs
        batch: dict[str, bytes] = {}
        batch_size = 0
        for __, entry in wanted:
            if (size := await next_size()) > SMALL_FILE_SIZE:
                await asyncio.to_thread(blobs.add, _Download(reader, size, source.timeout), entry["digest"])
                continue
            batch[entry["digest"]] = await read(size)
            batch_size += size + 4096
            if batch_size > BATCH_SIZE:
                await asyncio.to_thread(_add_batch, blobs, batch)
                batch, batch_size = {}, 0
        await asyncio.to_thread(_add_batch, blobs, batch)
    except EOFError:
        raise MusterError("the other node's copy changed, or the connection broke") from None
    finally:
        writer.close()


def _check_room(store: Store, missing: Tree, restoring: bool, expendable: Collection[str]) -> None:
    size = sum(entry["size"] for entry in missing.values())
    if not restoring:
        store.make_room(size, expendable)
    elif (free := shutil.disk_usage(store.staging.folder.parent).free) < size:
        raise MusterError(f"{units.size(size)} does not fit in the working folder, which has {units.size(free)} free")


def _add_batch(blobs: Blobs, batch: dict[str, bytes]) -> None:
    """Without fsync. After a power cut a copy may be damaged, which its digest shows before it is used."""
    quick = Blobs(blobs.folder)
    for digest, data in batch.items():
        quick.add(io.BytesIO(data), digest)
