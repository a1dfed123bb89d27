"""Versions of drivers and firmware."""

import re
from typing import NamedTuple


class Version(NamedTuple):
    """Sorts as a number, so that of two equally common versions the newer is taken for the right one."""

    numbers: tuple[int, ...]
    text: str

    @classmethod
    def of(cls, text: str) -> "Version":
        return cls(tuple(map(int, re.findall(r"[0-9]{1,18}", text))), text)

    def is_within(self, series: str) -> bool:
        """`550.90.07` is within `550` and `550.90`."""
        start = Version.of(series).numbers
        return self.numbers[: len(start)] == start
