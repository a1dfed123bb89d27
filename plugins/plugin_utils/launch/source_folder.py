"""List the files of `launch_src`, and warn of those that will not be on the nodes as they are on the controller."""

import os
import stat
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ..setup.git_files import list_files
from .sources import Found

MAX_FILES = 100_000

# A folder in muster_output that holds one of these is a run's record or a report.
_RECORD_FILES = ("run.json", "report.json", ".offsets", ".lock", "job.sbatch")

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LFS_POINTER_SIZES = range(120, 300)  # three lines, one with a SHA-256; no other file is opened

_WARNINGS = {
    "output": "launch_src leaves out untracked folders in muster_output: {}. To send one, `git add` it or set "
    "muster_output to another folder. Otherwise list it in .gitignore.",
    "submodule": "launch_src has submodules that are empty: {}. Run `git submodule update --init --recursive`.",
    "lfs": "launch_src has Git LFS pointers in place of files: {}. Run `git lfs pull`.",
    "outside": "launch_src has links that lead outside it: {}. Only the links are sent, so their targets must already "
    "be on the nodes.",
    "unsent": "launch_src has links to files that it does not send: {}. They will be broken on the nodes.",
}


class SourceFolder:
    """The user's folder. `found` holds what is sent: all that git does not ignore, less Muster's records and `data`."""

    def __init__(self, folder: Path, limit_mb: float, output: Path, data: Mapping[str, Path]) -> None:
        if not folder.is_dir():
            raise MusterError(f"launch_src {folder} is not a folder on the controller.")
        self.found: Found = {}
        self._top, self._output = folder.resolve(), output.resolve()
        self._problems: defaultdict[str, list[str]] = defaultdict(list)  # by key of _WARNINGS
        self._data = tuple(f"{name}/" for target, path in data.items() for name in self._names_of(target, path))
        self._collect(limit_mb)
        self._check_links()
        self._problems["lfs"] = [name for name, file in self.found.items() if _is_lfs_pointer(*file)]

    @property
    def warnings(self) -> list[str]:
        return [text.format(listed(sorted(names))) for key, text in _WARNINGS.items() if (names := self._problems[key])]

    def _names_of(self, target: str, path: Path) -> Iterator[str]:
        """The names that an entry of `launch_data` has in this folder, itself or through a link."""
        real = _real(str(path))
        for place in (real, _real(str(path.parent)) / path.name):
            if self._top in place.parents:
                yield str(place.relative_to(self._top))
        if _real(f"{self._top}/{target}") == real:
            yield target

    def _collect(self, limit_mb: float) -> None:
        sizes: Counter[str] = Counter()
        total = 0
        for name, path, info in self._files(self._top, ""):
            if name in self.found:  # git lists a folder's files twice if a tracked file had its name
                continue
            self.found[name] = (path, info)
            sizes[name.partition("/")[0]] += info.st_size
            total += info.st_size
            if total > limit_mb * 1e6 or len(self.found) > MAX_FILES:
                largest = listed(f"{top} ({size / 1e6:.1f} MB)" for top, size in sizes.most_common(3))
                limit = f"{MAX_FILES} files" if len(self.found) > MAX_FILES else f"launch_src_limit, {limit_mb:g} MB"
                raise MusterError(
                    f"launch_src {self._top} holds more than {limit}. Among the largest: {largest}. "
                    "Send data with launch_data, and list what the job does not need in .gitignore."
                )

    def _files(self, folder: Path, prefix: str) -> Iterator[tuple[str, str, os.stat_result]]:
        for name in self._without_records(folder):
            if self._data and f"{prefix}{name}/".startswith(self._data):
                continue
            path = f"{folder}/{name}"
            try:
                info = os.lstat(path)
            except (FileNotFoundError, NotADirectoryError):
                continue
            if stat.S_ISLNK(info.st_mode) and os.path.isfile(path) and not _real(path).is_relative_to(self._top):
                info = os.stat(path)  # on a node it would point at nothing, so the file goes in its place
            if stat.S_ISDIR(info.st_mode):  # a submodule, or another repository
                if not set(os.listdir(path)) - {".git"}:
                    self._problems["submodule"].append(prefix + name)
                yield from self._files(Path(path), f"{prefix}{name}/")
            elif stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
                yield prefix + name, path, info

    def _without_records(self, folder: Path) -> Iterator[str]:
        """Muster writes only folders into muster_output. What git tracks there, and plain files, are the user's."""
        output = f"{self._output.relative_to(folder)}/" if folder in self._output.parents else None
        left_out = set()
        for name, is_tracked in list_files(folder, "launch_src").items():
            if output and name.startswith(output) and "/" in name.removeprefix(output) and not is_tracked:
                left_out.add(self._output / name.removeprefix(output).partition("/")[0])
            else:
                yield name.rstrip("/")
        for path in left_out:
            if not any(os.path.exists(path / name) for name in _RECORD_FILES):
                self._problems["output"].append(str(path.relative_to(self._top)))

    def _check_links(self) -> None:
        links = {name: path for name, (path, info) in self.found.items() if stat.S_ISLNK(info.st_mode)}
        sent = {".", *self.found, *(folder for name in self.found for folder in _folders_of(name))} if links else ()
        for name, path in links.items():
            target = _real(path)
            if not target.is_relative_to(self._top):
                self._problems["outside"].append(f"{name} -> {os.readlink(path)}")
            elif os.path.exists(path) and str(target.relative_to(self._top)) not in sent:
                self._problems["unsent"].append(f"{name} -> {os.readlink(path)}")


def _real(path: str) -> Path:
    """Unlike `Path.resolve`, this accepts links that form a loop."""
    return Path(os.path.realpath(path))


def _folders_of(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name


def _is_lfs_pointer(path: str, info: os.stat_result) -> bool:
    if info.st_size not in _LFS_POINTER_SIZES or not stat.S_ISREG(info.st_mode):
        return False
    with open(path, "rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER
