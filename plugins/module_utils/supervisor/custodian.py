"""What node 0 may ask of each node about checkpoints. The other half is `keeper`."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ..checkpoints import transfer
from ..checkpoints.folder import Listing, Watch, is_setting, listing, without_logs
from ..checkpoints.local import Local
from ..checkpoints.store import Snapshot, Store
from ..runs.model import Orders
from ..runs.ports import open_door
from . import wire
from .job import everyone
from .wire import Message

T = TypeVar("T")

LOOK_INTERVAL = 0.5


class Custodian:
    def __init__(self, orders: Orders, checkpoint_dir: str, warn: Callable[[str], None]) -> None:
        self._orders = orders
        self._warn = warn
        self._store = Store(Path(orders["store"]))
        self._local = Local(Path(orders["workdir"]), checkpoint_dir, self._store)
        self._disk = ThreadPoolExecutor(1)  # one change to the folder or the store at a time
        self._watch: Watch | None = None
        self._looking: asyncio.Future[None] | None = None
        self._left_out: set[str] = set()
        self._taken: Listing = {}
        self._number = 0  # of the last snapshot that we were told of

    async def _on_disk(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._disk, work, *args)

    async def open(self) -> Message:
        """Start to serve copies, and say where, and which folder this node sees."""
        door = open_door(self._orders["address"])
        self._server = await wire.listen(
            door, self._orders["token"], lambda _, *ends: transfer.serve(self._store.blobs, *ends)
        )
        folder = await self._on_disk(self._local.identify, self._orders["run"]["id"])
        return {"source": [self._orders["address"], door.getsockname()[1]], "folder": folder}

    async def begin_attempt(self, is_intact: Callable[[], bool]) -> None:
        self._is_intact = is_intact
        loop = asyncio.get_running_loop()

        def warn(text: str) -> None:
            loop.call_soon_threadsafe(self._warn, text)

        with contextlib.suppress(OSError):
            await self._on_disk(self._local.mark_in_use)
        self._watch = await self._on_disk(Watch, self._local.folder, lambda: [each.pid for each in everyone()], warn)
        self._looking = asyncio.ensure_future(self._keep_looking(self._watch))

    async def _keep_looking(self, watch: Watch) -> None:
        while True:
            began = time.monotonic()
            with contextlib.suppress(OSError):
                await self._on_disk(watch.look)
            await asyncio.sleep(min(max(LOOK_INTERVAL, 20 * (time.monotonic() - began)), 5))

    def end_attempt(self) -> None:
        """Nothing that is in the folder from now on counts as finished."""
        if self._looking:
            self._looking.cancel()
            self._looking = None
        if self._watch:
            self._left_out |= self._watch.left_out

    async def was_written(self) -> bool:
        """Whether this attempt changed the folder."""
        if self._watch:
            with contextlib.suppress(OSError):
                await self._on_disk(self._watch.look)
        return bool(self._watch and self._watch.written)

    async def close(self, finished: bool) -> None:
        with contextlib.suppress(OSError):
            await self._on_disk(self._local.tidy)
            if self._watch:
                await self._on_disk(self._watch.look)
                await self._on_disk(self._local.mark_left, finished, self._number + self._watch.unsaved)

    @property
    def changed_at(self) -> float:
        return self._watch.changed_at if self._watch else 0

    def pulse(self) -> Message:
        if not (self._watch and self._looking):
            return {}
        return {"quiet": self._watch.quiet, "unsaved": self._watch.unsaved, "left_out": [*self._watch.left_out][:64]}

    async def on_holdings(self) -> Message:
        await self._on_disk(self._local.tidy)
        return {**await self._on_disk(self._store.holdings), "given": await self._on_disk(self._local.given)}

    async def on_take(self, number: int, copy: bool, running: bool, left_out: list[str]) -> Message:
        """Make this node's part. Without `copy`, only vouch that the folder is quiet: another node shares it."""
        watch = self._watch
        skipped = self._left_out.union(left_out, watch.left_out if watch else ())
        if running and not await self._is_quiet():
            return {"quiet": False}
        files = watch.files if running and watch else await self._on_disk(listing, self._local.folder)
        files = without_logs(files, skipped)
        try:
            part = await self._on_disk(self._local.take, number, files) if copy else None
        except FileNotFoundError:
            return {"quiet": False}
        if running and not await self._is_quiet():
            return {"quiet": False}
        self._taken = files
        return {"quiet": True, "part": part, "settings_only": all(map(is_setting, files))}

    async def _is_quiet(self) -> bool:
        if not (self._watch and self._looking):
            return False
        await self._on_disk(self._watch.look, True)
        return self._watch.quiet and self._looking is not None and self._is_intact()

    async def on_commit(self, snapshot: Snapshot, taken: bool) -> None:
        self._number = max(self._number, snapshot["number"])
        if taken and self._watch:
            self._watch.saved = self._taken
        await self._on_disk(self._store.commit, snapshot)

    async def on_unchanged(self) -> None:
        if self._watch:
            self._watch.saved = self._taken

    async def on_pull(self, part: str, source: list[Any]) -> None:
        orders = self._orders
        timeout = orders["limits"]["peer_timeout"]
        await transfer.pull(self._store, part, (source[0], source[1]), orders["token"], orders["node"], timeout)

    async def on_verify(self, part: str) -> None:
        await self._on_disk(self._store.verify, part)

    async def on_prune(self, keep: list[str]) -> None:
        await self._on_disk(self._store.prune, keep)

    async def on_restore(self, snapshot: Snapshot | None, own_ranks: list[int]) -> None:
        aside = await self._on_disk(self._local.restore, snapshot, own_ranks, [*self._left_out])
        if aside.moved:
            self._warn(f"The checkpoint folder held files that are not part of a finished checkpoint. {aside.note()}")
