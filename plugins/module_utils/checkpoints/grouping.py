"""Group the files of a checkpoint folder into saves."""

from __future__ import annotations

import functools
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from . import layouts, names
from .model import File, FileKind, Save


class Location(NamedTuple):
    key: str
    series: str
    step: int | None
    is_folder: bool
    numbered: bool


def group(files: Iterable[File], world_size: int, is_declared: Callable[[File], bool] = lambda __: False) -> list[Save]:
    """Some of the results hold only documents. Whether those are saves depends on the job; see `assessment`."""
    by_purpose = (file if is_declared(file) else _by_purpose(file) for file in files)
    files = _without_temporary_files([file for file in by_purpose if file.kind != FileKind.LOG])
    step_families = _step_families(files, world_size)
    saves: dict[str, Save] = {}
    for file in files:
        location = _locate(file, step_families)
        if file.kind == FileKind.EMPTY_FOLDER and not location.is_folder:
            continue
        if location.key not in saves:
            saves[location.key] = Save(*location)
        saves[location.key].files.append(file._replace(kind=FileKind.DOCUMENT) if _is_pointer(file, location) else file)
    return list(saves.values())


def in_numbered_folder(path: str) -> bool:
    return _numbered_folder(posixpath.dirname(path)) is not None


def _by_purpose(file: File) -> File:
    """Outputs are left alone like logs, unless they lie in a save's folder. Inputs are never a save by themselves."""
    if file.kind not in (FileKind.DATA, FileKind.DOCUMENT):
        return file
    in_save = in_numbered_folder(file.path)
    if names.is_output(posixpath.basename(file.path) if in_save and file.kind == FileKind.DATA else file.path):
        return file._replace(kind=FileKind.DOCUMENT if in_save else FileKind.LOG)
    if not in_save and (names.is_input(file.path) or names.is_plain_array(file.path)):
        return file._replace(kind=FileKind.DOCUMENT)
    return file


def _without_temporary_files(files: list[File]) -> list[File]:
    """A save's folder that holds nothing else counts as empty: a script that looks for the highest step finds it."""
    kept = [file for file in files if not names.is_temporary(file.path)]
    if len(kept) == len(files):
        return kept
    occupied = {(file.folder, _numbered_folder(posixpath.dirname(file.path))) for file in kept}
    for file in files:
        location = _numbered_folder(posixpath.dirname(file.path))
        if location and (file.folder, location) not in occupied and not names.is_temporary(f"{location.key}/"):
            kept.append(file._replace(kind=FileKind.EMPTY_FOLDER))
    return kept


def _is_pointer(file: File, location: Location) -> bool:
    return (
        file.kind == FileKind.DATA and not location.is_folder and "." not in file.path[-5:] and layouts.is_pointer(file)
    )


def _locate(file: File, step_families: set[str]) -> Location:
    folder, name = posixpath.split(file.path)
    if location := _numbered_folder(folder):
        return location
    step = names.named_step(name)
    is_step_file = step is not None or names.pattern(file.path) in step_families
    if not (step is not None or (is_step_file and names.names_a_save(name))) and (location := _plain_folder(folder)):
        return location
    parent = names.without_ranks(folder)
    if is_step_file:
        number = names.plain_number(name) if step is None else step
        tag = "*best" if names.is_best(name) else "*"
        label = name if layouts.is_lightning_file(name) else f"{tag}{number}{names.epoch_beside_step(name)}"
        key = posixpath.join(parent, label)
        series = posixpath.join(names.pattern(parent), f"{tag}#")
        return Location(key, series, number, is_folder=False, numbered=step is not None)
    if layouts.is_lightning_file(name):
        series = posixpath.join(names.pattern(parent), re.sub(r"-v\d+", "", name))
        return Location(posixpath.join(parent, name), series, None, is_folder=False, numbered=False)
    key = _overwritten_set(folder)
    if names.is_best(file.path) and not names.is_best(key):
        key = posixpath.join(key, "*best")
    return Location(key, names.pattern(key), None, is_folder=False, numbered=False)


@functools.lru_cache(maxsize=4096)
def _numbered_folder(folder: str) -> Location | None:
    """The innermost step counts, and the outermost folder that has it: `checkpoint-40/global_step40/` is one save."""
    parts = folder.split("/")
    steps = [names.folder_step(name) for name in parts]
    step = next((step for step in reversed(steps) if step is not None), None)
    return None if step is None else _folder_location(parts[: steps.index(step) + 1], step, numbered=True)


@functools.lru_cache(maxsize=4096)
def _plain_folder(folder: str) -> Location | None:
    """A folder such as `1000` or `model_1000`."""
    parts = folder.split("/")
    for index, name in enumerate(parts):
        if (number := names.plain_number(name)) is not None and re.fullmatch(r"([^\d]*[-_=])?\d+", name):
            return _folder_location(parts[: index + 1], number, numbered=False)
    return None


def _folder_location(parts: list[str], step: int, numbered: bool) -> Location:
    key = names.without_ranks("/".join(parts))
    return Location(key, names.pattern(key), step, is_folder=True, numbered=numbered)


@functools.lru_cache(maxsize=4096)
def _overwritten_set(folder: str) -> str:
    """Files with fixed names go together if they lie in one subfolder, or directly in the checkpoint folder."""
    parts = folder.split("/")
    for index, name in enumerate(parts):
        if name.endswith(".ckpt") or names.is_best(name):
            return "/".join(parts[: index + 1])
    if any(map(names.is_run_folder, parts)):
        return names.without_ranks(folder)
    return parts[0] if names.without_ranks(parts[0]) == parts[0] else ""


def _step_families(files: list[File], world_size: int) -> set[str]:
    """The patterns of files such as `model_1000.pt` whose number is a step, and not a rank or a layer.

    If unsure, assume that it is not a step. That costs disk, while the other mistake would restore one shard of many.
    """
    families: dict[str, set[int]] = defaultdict(set)
    samples = {}
    for file in files:
        name = posixpath.basename(file.path)
        if not in_numbered_folder(file.path) and (number := names.plain_number(name)) is not None:
            families[names.pattern(file.path)].add(number)
            samples[names.pattern(file.path)] = name
    found = set()
    for family, numbers in families.items():
        interval = functools.reduce(math.gcd, numbers)
        is_round = interval % 5 == 0 or interval >= 16
        may_be_ranks = max(numbers) < world_size
        if not may_be_ranks and (is_round or names.names_a_save(samples[family])):
            found.add(family)
    return found
