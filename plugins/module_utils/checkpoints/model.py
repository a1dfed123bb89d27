"""Define the checkpoint types: files as a node reports them, saves, and snapshots as they are stored.

- A save is whole (complete), torn (incomplete) or unproven (neither is certain).
- A series is the saves that follow each other, such as checkpoint-40 and checkpoint-60.
- A stamp identifies one version of a file by its path, size and modification time.
- A part is the files that one node wrote of a save.
- A document is a file that cannot hold weights, such as JSON or text.
"""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import NamedTuple, TypedDict

SNAPSHOT_VERSION = 2
MAX_PROGRESS_TIMES = 256
OUTPUT_DELAY = 0.1  # from when a job prints a line until the supervisor reads it


class FileKind(IntEnum):
    DATA = 0  # may hold weights
    DOCUMENT = 1  # text, a picture, a link or an empty file
    LOG = 2  # the job appends to it or holds it open
    EMPTY_FOLDER = 3


class File(NamedTuple):
    """One file of a checkpoint folder. Its path starts at that folder."""

    path: str
    size: int
    mtime_ns: int
    kind: int = FileKind.DATA
    complete: bool | None = None  # by its format; None if the format cannot tell
    written: float | None = None  # on the monotonic clock; None if that was before this attempt
    rewrites: int = 0  # how often this attempt replaced a version of its own
    renamed: bool = False  # it arrived by a rename
    text: str | None = None  # the target of a link, or the contents of a file of one short line
    has_step: bool = False  # JSON that holds a step counter
    origin: str | None = None  # for a copy that Muster placed, the folder that holds the original
    folder: str = ""  # the id of the folder that holds it
    open: bool = False  # a process of the job has it open for writing

    @property
    def stamp(self) -> str:
        return stamp(self.path, self.size, self.mtime_ns)


@functools.lru_cache(maxsize=1 << 16)
def stamp(path: str, size: int, mtime_ns: int) -> str:
    """Identify one version of a file without reading it. Copies keep the time, and so the stamp."""
    return hashlib.blake2b(f"{path} {size} {mtime_ns}".encode(errors="replace"), digest_size=5).hexdigest()


@dataclass
class Save:
    """Files that are kept, copied, set aside and restored together, from all nodes."""

    key: str  # the same for each version of a save that is overwritten
    series: str  # the same for saves that follow each other, such as checkpoint-40 and checkpoint-60
    step: int | None
    is_folder: bool
    numbered: bool  # its name certainly holds a step, so it is written only once
    files: list[File] = field(default_factory=list)
    stage: int = 0  # steps compare only within one; see `assessment._assign_stages`

    @property
    def order(self) -> tuple[int, int, int]:
        """The highest of a series is the one to resume from."""
        return self.stage, self.step or 0, self.mtime_ns

    @property
    def data(self) -> list[File]:
        return [file for file in self.files if file.kind == FileKind.DATA]

    @property
    def stamps(self) -> frozenset[str]:
        return frozenset(file.stamp for file in self.files)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def mtime_ns(self) -> int:
        return max((file.mtime_ns for file in self.data or self.files), default=0)


class SaveState(str, Enum):
    WHOLE = "whole"
    UNPROVEN = "unproven"
    TORN = "torn"  # or, while the job runs, still being written


class SaveVerdict(NamedTuple):
    state: SaveState
    reason: str = ""  # why it is torn
    inferred: bool = False  # torn only by comparison with earlier saves, so it stays if there is nothing better
    marker: str | None = None  # the last file or the call that proved it whole


class Part(TypedDict):
    rank: int  # of the node that wrote it
    tree: str  # the digest of the list of its files


class Snapshot(TypedDict):
    """One version of a save that was not torn. Every node stores this record, and some hold copies of its parts."""

    format_version: int
    id: str
    revision: int  # a node that was out of reach may hold an earlier one
    number: int
    created: float
    folder: str  # launch_checkpoint_dir
    key: str
    series: str
    step: int | None
    path: str  # what a script would load, from the checkpoint folder
    whole: bool
    marker: str | None
    size: int
    mtime_ns: int
    overwritten: bool  # the next save may replace its files, so its writer keeps a copy too
    stamps: str  # of its files, with spaces between them
    outdated: str  # the stamps of older files of the same names on other nodes
    together: dict[str, int]  # how many files of each name pattern the job writes in every save
    last: str | None  # the pattern that it writes last
    world_size: int
    writers: dict[str, int]  # the node rank of each folder that holds some of its files
    parts: list[Part]  # empty until it is copied
    replicated: bool  # it would survive the loss of a node
    rejected: bool  # the job could not load it
    restoring: bool  # its files are being restored, so missing ones do not mean that it was deleted
    deleted: bool  # it was removed while the job ran


def stamps_of(snapshot: Snapshot | None) -> frozenset[str]:
    return _split(snapshot["stamps"]) if snapshot else frozenset()


@functools.lru_cache(maxsize=16)
def _split(stamps: str) -> frozenset[str]:
    return frozenset(stamps.split())


def display_name(snapshot: Snapshot) -> str:
    return snapshot["path"] or snapshot["folder"]


@dataclass
class Evidence:
    """What is known of the job apart from its files. Times are on the monotonic clock."""

    world_size: int
    marker: str | None = None  # launch_checkpoint_marker
    now: float = 0
    running: bool = False
    ended_well: bool = False
    interrupted: bool = False  # the last attempt may have been killed while it was saving
    stop_requested: float | None = None  # set if the workers then exited within their grace
    first_progress: float | None = None
    progress: tuple[float, ...] = ()  # the latest times at which the job's step advanced, oldest first
    declared: dict[str, float] = field(default_factory=dict)  # when the script called checkpoint_saved, by path

    def trained_since(self, moment: float | None) -> bool:
        """Output is read with a delay, so this needs two progress lines after the moment, or one a second after it."""
        if moment is None or not self.progress:
            return False
        margin = OUTPUT_DELAY if len(self.progress) > 1 and self.progress[-2] > moment else 1
        return self.progress[-1] > moment + margin

    def trained_between(self, start: float, end: float) -> bool:
        is_forgotten = len(self.progress) == MAX_PROGRESS_TIMES and self.progress[0] > end
        return is_forgotten or any(start + OUTPUT_DELAY < moment < end for moment in self.progress)
