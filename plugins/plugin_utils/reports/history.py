"""Store error counters and cabling from one health report, for comparison with the next."""

from pathlib import Path

from ...module_utils.common.files import read_versioned, write_json
from ...module_utils.preflight.node_data import NodeHistory

FORMAT_VERSION = 1
NAME = "counters.json"


def load(folder: Path) -> dict[str, NodeHistory]:
    stored = read_versioned(folder / NAME, FORMAT_VERSION)
    return stored["nodes"] if stored else {}


def save(folder: Path, records: dict[str, NodeHistory]) -> None:
    write_json(folder / NAME, {"format_version": FORMAT_VERSION, "nodes": records})
