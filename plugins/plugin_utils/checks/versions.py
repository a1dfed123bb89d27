"""Parse and compare driver and firmware versions."""

import re
from typing import NamedTuple


class Version(NamedTuple):
    """A version that sorts numerically, so that the newer of two equally common versions is the reference."""

    numbers: tuple[int, ...]
    text: str

    @classmethod
    def of(cls, text: str) -> "Version":
        return cls(tuple(map(int, re.findall(r"[0-9]{1,18}", text))), text)

    def is_within(self, series: str) -> bool:
        """Return whether the version starts with `series`: `550.90.07` is within `550` and `550.90`."""
        start = Version.of(series).numbers
        return self.numbers[: len(start)] == start
