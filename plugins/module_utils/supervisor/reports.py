"""Exit codes that mpirun's workers report themselves. Their parent is a daemon that tells only node 0."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Callable


class Reports:
    def __init__(self, on_exit: Callable[[int, int], None]) -> None:
        self._on_exit = on_exit
        self._source, self._sink = os.pipe()
        self.path = f"/proc/{os.getpid()}/fd/{self._sink}"  # mpirun closes the descriptors that it inherits
        self.codes: dict[int, int] = {}  # by rank
        asyncio.get_running_loop().add_reader(self._source, self._read)

    def _read(self) -> None:
        for rank, code in re.findall(rb"(\d+) (\d+)\n", os.read(self._source, 65536)):
            self.codes[int(rank)] = int(code)
            self._on_exit(int(rank), int(code))

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._source)
        os.close(self._source)
        os.close(self._sink)
