"""Write a run's folder on the controller. When its name is used again, the earlier run's files move to `earlier/`."""

import base64
import time
from pathlib import Path

from ...module_utils.common.files import locked, read_json, read_versioned, replacing, write_json
from ...module_utils.common.run_model import Run
from ...module_utils.runs.log import NOTE
from ...module_utils.storage.blobs import inside
from .record import RECORD_VERSION, Record


class Archive:
    def __init__(self, output: Path, run: Run) -> None:
        self.folder = inside(output, run["name"])
        self._id = run["id"]

    def log(self, node: str) -> Path:
        return inside(self.folder, f"{node}.log")

    def open_log(self, node: str) -> int:
        """Make sure that the node's log is this run's, and return the offset on the node up to which we have it."""
        log, mark = self.log(node), read_json(self._mark(node))
        if log.exists() and mark and mark["id"] == self._id and log.stat().st_size >= mark["size"]:
            return mark["offset"]
        if log.exists() and not (mark and mark["id"] == self._id):
            self._move_to_earlier(log, mark["id"] if mark else "unknown")
        write_json(self._mark(node), {"id": self._id, "offset": 0, "size": 0})
        log.write_bytes(b"")
        return 0

    def extend_log(self, node: str, offset: int, data: bytes, skipped: int) -> None:
        with open(self.log(node), "r+b") as out:
            out.seek(read_json(self._mark(node))["size"])  # an interrupted call may have written past the mark
            if skipped:
                out.write(f"\n{NOTE}{skipped} bytes were rotated away; see launch_log_limit.\n".encode())
            out.write(data)
            size = out.truncate()
        write_json(self._mark(node), {"id": self._id, "offset": offset + len(data), "size": size})

    def subfolder(self, name: str) -> Path:
        """Return the path of a subfolder for this run, after moving an earlier run's away."""
        path, mark = self.folder / name, self.folder / f".{name}.json"
        with locked(self.folder / ".lock"):
            if (owner := read_json(mark)) != self._id:
                if owner and path.exists():
                    self._move_to_earlier(path, owner)
                write_json(mark, self._id)
        return path

    def save_dumps(self, node: str, dumps: dict[str, str]) -> None:
        for name, data in dumps.items():
            with replacing(inside(self.subfolder("dumps"), f"{node}/{name}")) as out:
                out.write(base64.b64decode(data))

    def save_record(self, record: Record, from_head: bool) -> Record:
        """Write the record, and return the one in effect. A final record is replaced only by one from node 0."""
        path = self.folder / "run.json"
        stored: Record | None = read_versioned(path, RECORD_VERSION)
        if stored and stored["id"] != self._id:
            self._move_to_earlier(path, stored["id"])
            self.subfolder("dumps")
        elif stored and ((stored["ended"] and not from_head) or _was_aborted(stored)):
            return stored
        write_json(path, record)
        return record

    def _mark(self, node: str) -> Path:
        return inside(self.folder, f".offsets/{node}.json")

    def _move_to_earlier(self, path: Path, run_id: str) -> None:
        target = inside(self.folder, f"earlier/{run_id}/{path.name}")
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target.with_name(f"{target.name}-{time.time_ns()}") if target.is_dir() else target)


def _was_aborted(record: Record) -> bool:
    """Whether the controller aborted the start. The nodes saw only a stop, so their record says less."""
    return record["cause"] is not None and record["cause"]["id"] == "start_failed"
