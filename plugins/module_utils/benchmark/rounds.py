"""Where a node keeps a round of a benchmark, and whether one is under way."""

from __future__ import annotations

from pathlib import Path

from ..common.files import is_locked
from ..common.home import Home

LOCK = "lock"  # the agent holds it for as long as it lives


def rounds_folder(home: Home) -> Path:
    return home.benchmarks / home.node


def is_round_running(folder: Path) -> bool:
    return is_locked(folder / LOCK)


def is_benchmarking(home: Home) -> bool:
    return any(map(is_round_running, rounds_folder(home).glob("*")))
