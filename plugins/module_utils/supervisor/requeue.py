"""Ask the batch script whether the Slurm job goes on in another allocation."""

from __future__ import annotations

import asyncio
import contextlib
import time
from pathlib import Path

from ..common.run_model import Allocation, Ending
from ..slurm import allocations
from ..slurm.allocations import RequeueRequest

TIMEOUT = 180  # Slurm's controller may be slow to answer
POLL_INTERVAL = 0.05


async def ask_for_requeue(batch: Path, allocation: Allocation, request: RequeueRequest) -> Ending | None:
    """Returns the end of this allocation, or None if Slurm has no part in it."""
    deadline = time.monotonic() + TIMEOUT
    with contextlib.suppress(OSError):
        await asyncio.to_thread(allocations.write_message, batch / allocations.REQUEST, allocation, request)
        while time.monotonic() < deadline:
            if answer := await asyncio.to_thread(allocations.read_answer, batch, allocation):
                return answer["ending"]
            await asyncio.sleep(POLL_INTERVAL)
    return None
