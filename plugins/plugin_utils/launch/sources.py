"""List, hash and pack the controller's files for the nodes: the user's folder, or a bundled workload's."""

import hashlib
import os
import stat
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from ...module_utils.common.errors import MusterError
from ...module_utils.common.files import read_json, write_json
from ...module_utils.storage import tar_bundle
from ...module_utils.storage.blobs import Tree, digest_of, encode_tree
from ...module_utils.storage.trees import plain_mode, walk
from ..ansible_ext.play_state import temp_path
from ..setup.git_files import list_files
from ..text.names import listed

MAX_FILES = 100_000

Found = dict[str, tuple[str, os.stat_result]]  # by name in the tree: its path on the controller, and its stat


@dataclass
class Sources:
    """The blobs that a launch needs on each node."""

    blobs: dict[str, tuple[str, int]] = field(default_factory=dict)  # by digest: a path here, and its size

    def add(self, found: Found, cache_file: Path | None, update_cache: bool) -> str:
        """Hash the files and return the tree's digest. With `cache_file`, unchanged files are not read again."""
        remembered = read_json(cache_file, {}) if cache_file else {}
        kept, tree = {}, Tree()
        settled = time.time_ns() - 2 * 10**9  # a newer file may change again within one tick of its filesystem's clock
        for name, (path, info) in found.items():
            if stat.S_ISLNK(info.st_mode):
                tree[name] = {"link": os.readlink(path)}
                continue
            stamp = f"{info.st_ino} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"
            digest = remembered.get(stamp) or digest_of(path)
            if info.st_ctime_ns < settled:
                kept[stamp] = digest
            tree[name] = {"digest": digest, "size": info.st_size, "mode": plain_mode(info)}
            self.blobs[digest] = (path, info.st_size)
        if cache_file and update_cache and kept != remembered:
            write_json(cache_file, kept)
        encoded = encode_tree(tree)
        digest = hashlib.sha256(encoded).hexdigest()
        tree_file = temp_path(f"tree-{digest}")
        tree_file.write_bytes(encoded)
        self.blobs[digest] = (str(tree_file), len(encoded))
        return digest

    def size(self, digests: Iterable[str]) -> int:
        return sum(self.blobs[digest][1] for digest in digests)

    def pack(self, out: IO[bytes], digests: Iterable[str]) -> None:
        tar_bundle.pack(out, ((digest, *self.blobs[digest]) for digest in digests))


def bundled(folder: Path) -> Found:
    """List a folder of the collection."""
    return {name: (str(folder / name), info) for name, info in walk(folder, skip=("__pycache__",))}


def users_folder(folder: Path, limit_mb: float, output: Path) -> Found:
    """The files of `launch_src`, less Muster's records where those lie inside it."""
    if not folder.is_dir():
        raise MusterError(f"launch_src {folder} is not a folder on the controller.")
    folder = folder.resolve()
    records = f"{output.resolve()}/" if output.resolve() != folder else "\0"
    found: Found = {}
    sizes: dict[str, int] = {}
    total = 0
    for name, path, info in _files(folder, "", folder):
        if path.startswith(records):
            continue
        found[name] = (path, info)
        top = name.partition("/")[0]
        sizes[top] = sizes.get(top, 0) + info.st_size
        total += info.st_size
        if total > limit_mb * 1e6 or len(found) > MAX_FILES:
            by_size = sorted(sizes, key=sizes.__getitem__, reverse=True)
            largest = listed(f"{top} ({sizes[top] / 1e6:.1f} MB)" for top in by_size[:3])
            limit = f"{MAX_FILES} files" if len(found) > MAX_FILES else f"launch_src_limit, {limit_mb:g} MB"
            raise MusterError(
                f"launch_src {folder} holds more than {limit}. Among the largest: {largest}. "
                "List data and checkpoints in .gitignore, and let launch_prepare download them."
            )
    return found


def _files(folder: Path, prefix: str, top: Path) -> Iterator[tuple[str, str, os.stat_result]]:
    for listed_name in list_files(folder, "launch_src"):
        name = listed_name.rstrip("/")
        path = f"{folder}/{name}"
        try:
            info = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        if stat.S_ISLNK(info.st_mode) and os.path.isfile(path) and not Path(path).resolve().is_relative_to(top):
            info = os.stat(path)  # on a node it would point at nothing, so the file goes in its place
        if stat.S_ISDIR(info.st_mode):  # a submodule, or another repository
            if os.path.exists(f"{path}/.git"):
                yield from _files(Path(path), f"{prefix}{name}/", top)
        elif stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
            yield prefix + name, path, info
