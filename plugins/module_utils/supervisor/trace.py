"""Log the supervisor's decisions to `trace.log`, for debugging Muster itself.

A line may name nodes, causes and saves. It never holds the job's output, its environment or the run's token.
"""

from __future__ import annotations

import asyncio
import logging
import logging.handlers
import queue
import time
from pathlib import Path

MAX_BYTES = 128 << 10  # of trace.log, and as much again of trace.log.1
MAX_WAITING_LINES = 1000
FLUSH_TIMEOUT = 1

logger = logging.getLogger("muster.supervisor")
_waiting: queue.Queue[logging.LogRecord] = queue.Queue(MAX_WAITING_LINES)


def start(folder: Path) -> None:
    """A thread writes the file, so a full or hung disk only drops lines."""
    handler = logging.handlers.RotatingFileHandler(
        folder / "trace.log", maxBytes=MAX_BYTES, backupCount=1, encoding="ascii", errors="backslashreplace", delay=True
    )
    formatter = logging.Formatter("%(asctime)s.%(msecs)03dZ %(module)s: %(message).500s", "%Y-%m-%dT%H:%M:%S")
    formatter.converter = time.gmtime
    handler.setFormatter(formatter)
    logging.raiseExceptions = False
    logging.handlers.QueueListener(_waiting, handler).start()
    logger.addHandler(logging.handlers.QueueHandler(_waiting))
    logger.setLevel(logging.INFO)


async def flush() -> None:
    await asyncio.wait([asyncio.ensure_future(asyncio.to_thread(_waiting.join))], timeout=FLUSH_TIMEOUT)
