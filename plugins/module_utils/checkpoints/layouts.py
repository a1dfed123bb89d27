"""The frameworks' layouts of a save, and the file that each writes last."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from .model import File, FileKind, Save


class Layout(NamedTuple):
    """`signature`, `certain`, `key` and `per_rank` are regular expressions. Paths start at the save."""

    name: str
    signature: str  # a file by which the layout is recognised
    last_file: str = ""  # how its name ends
    pointer: str = ""  # instead, a file beside the save that is rewritten to name it
    certain: str = ""  # a file that only this framework writes, so that the last file must follow
    key: str = ""  # the name that the save must have
    per_rank: str = ""  # a file that every rank writes, perhaps after the last file


LAYOUTS = (
    Layout(
        "Trainer",
        signature=r"((adapter_)?config\.json|training_args\.bin|trainer_state\.json|rng_state(_\d+)?\.pth)",
        last_file="trainer_state.json",
        certain=r"training_args\.bin",
        key=r"checkpoint-\d+",
        per_rank=r"rng_state_\d+\.pth",
    ),
    Layout("torch.distributed.checkpoint", r".*\.distcp", last_file=".metadata", certain=r".*\.distcp"),
    Layout("DeepSpeed", r"[^/]*_(model|optim)_states\.pt", pointer="latest"),
    Layout("Megatron", r".+", pointer="latest_checkpointed_iteration.txt", key=r"iter_\d{7}"),
    Layout("Lightning", r"(last|(epoch|step)=[^/]*)(-v\d+)?\.ckpt", last_file=".ckpt"),
)

_POINTER_NAME = re.compile(r"(?<![a-z])(latest|last)(?![a-z])")


class Marker(NamedTuple):
    """The last file that a save should have, and those of its files that are one."""

    name: str
    files: list[File]
    certain: bool


def is_lightning_file(name: str) -> bool:
    return bool(re.fullmatch(LAYOUTS[-1].signature, name))


def layouts_of(save: Save) -> list[Layout]:
    """A save can have several: Trainer and Megatron may write through torch.distributed.checkpoint."""
    name = posixpath.basename(save.key)
    return [
        layout
        for layout in LAYOUTS
        if (not layout.key or re.fullmatch(layout.key, name)) and matching(save, layout.signature)
    ]


def matching(save: Save, expression: str) -> list[File]:
    compiled, depth = re.compile(expression), _depth(save)
    return [file for file in save.files if expression and compiled.fullmatch(file.path.split("/", depth)[-1])]


def _depth(save: Save) -> int:
    """How many folders lie between the checkpoint folder and the save's own files."""
    is_file = not save.is_folder and (save.step is not None or is_lightning_file(posixpath.basename(save.key)))
    folder = posixpath.dirname(save.key) if is_file else save.key.removesuffix("*best").rstrip("/")
    return folder.count("/") + 1 if folder else 0


def markers_of(save: Save, other_files: Iterable[File], custom: str | None) -> list[Marker]:
    """What must be there for the save to be whole. `other_files` are those that belong to no save."""
    beside = [file for file in other_files if posixpath.dirname(file.path) == posixpath.dirname(save.key)]
    if custom:
        inside = [file for file in save.files if is_custom_marker(file.path, custom)]
        later = [file for file in beside if is_custom_marker(file.path, custom) and file.mtime_ns >= save.mtime_ns]
        return [Marker(custom, inside or later, certain=False)]
    markers = []
    for layout in layouts_of(save):
        if layout.pointer:
            pointers = [file for file in beside if posixpath.basename(file.path) == layout.pointer and file.text]
            markers.append(Marker(layout.pointer, _reaching(save, pointers), certain=bool(pointers)))
        else:
            markers.append(Marker(layout.last_file, _last_files(save, layout), bool(matching(save, layout.certain))))
    if not markers and (pointers := [file for file in beside if pointed_step(file, save) is not None]):
        markers.append(Marker(posixpath.basename(pointers[0].path), _reaching(save, pointers), certain=False))
    return markers


def _last_files(save: Save, layout: Layout) -> list[File]:
    """Empty unless each folder with the layout's files has one: model and optimizer may be saved one by one."""
    found = [file for file in save.files if file.path.endswith(layout.last_file)]
    needed = {posixpath.dirname(file.path) for file in matching(save, layout.signature)}
    return found if needed <= {posixpath.dirname(file.path) for file in found} else []


def is_custom_marker(path: str, marker: str | None) -> bool:
    return bool(marker and (fnmatchcase(path, marker) or fnmatchcase(path, f"*/{marker}")))


def is_pointer(file: File) -> bool:
    """A link or a line of text, such as `latest`, that may name the save to load."""
    name = posixpath.basename(file.path)
    if name == "last" and file.kind == FileKind.DATA:  # a save of that name; a link has another kind
        return False
    return bool(_POINTER_NAME.search(name)) and file.text is not None and " " not in file.text


def pointed_step(file: File, save: Save) -> int | None:
    """The step that a pointer gives, if it is for saves like this one."""
    if save.step is None or not (is_pointer(file) and file.text):
        return None
    if file.text.isdecimal():
        return int(file.text)
    named = posixpath.basename(file.text.rstrip("/"))
    own = posixpath.basename(save.key if save.is_folder else save.files[0].path)
    if re.sub(r"\d+", "", named) != re.sub(r"\d+", "", own):
        return None
    pairs = zip(re.findall(r"\d+", named), re.findall(r"\d+", own))
    return next((int(theirs) for theirs, ours in reversed(list(pairs)) if int(ours) == save.step), None)


def pointer_updates(save: Save, other_files: list[File], marker: str | None) -> list[tuple[str, str]]:
    """The paths and new contents of the pointers that do not name the save that the job is to resume from."""
    folder, name = posixpath.split(save.key if save.is_folder else save.files[0].path)
    beside = [file for file in other_files if posixpath.dirname(file.path) == folder]
    updates = {}
    for file in beside:
        if file.text and pointed_step(file, save) not in (None, save.step):
            named = posixpath.join(posixpath.dirname(file.text.rstrip("/")), name)
            updates[file.path] = str(save.step) if file.text.isdecimal() else named
    for layout in layouts_of(save):
        pointers = [file for file in beside if posixpath.basename(file.path) == layout.pointer]
        is_used = layout.pointer and (pointers or marker == layout.pointer)
        if save.is_folder and is_used and not (pointers and all(file.text for file in pointers)):
            updates[posixpath.join(folder, layout.pointer)] = str(save.step) if layout.key else name
    return list(updates.items())


def _reaching(save: Save, pointers: list[File]) -> list[File]:
    """The pointers that name this save or a later one."""
    return [
        file
        for file in pointers
        if file.text == posixpath.basename(save.key)
        or ((step := pointed_step(file, save)) is not None and step >= (save.step or 0))
    ]
