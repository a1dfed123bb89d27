"""Tell from a file's format what it holds, and whether it was cut short."""

from __future__ import annotations

import json
import math
import os
import re
from typing import IO, NamedTuple

from .model import FileKind
from .names import MEDIA_SUFFIXES

MAX_JSON_SIZE = 16 << 20
MAX_TEXT_LENGTH = 256

# Formats that cannot hold a model's weights.
DOCUMENT_SUFFIXES = frozenset(
    ".json .jsonl .yaml .yml .toml .ini .cfg .txt .csv .tsv .log .out .err .md .html .py .sh .jinja .lock".split()  # noqa: SIM905
).union(MEDIA_SUFFIXES)
_TENSOR_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".pkl", ".npz", ".npy")
_TRACKER_SIGNATURES = (b"brain.Event", b":W&B", b"SQLite format 3")  # TensorBoard, Weights & Biases, MLflow and Aim
_STEP_KEYS = frozenset(("step", "global_step", "iter", "iter_num", "iteration", "epoch"))


class Contents(NamedTuple):
    kind: FileKind
    complete: bool | None = None
    text: str | None = None
    has_step: bool = False


def inspect(source: IO[bytes], name: str, size: int) -> Contents:
    suffix = os.path.splitext(name)[1].lower()
    if not size:
        if suffix in _TENSOR_SUFFIXES:
            return Contents(FileKind.DATA, complete=False)
        return Contents(FileKind.DOCUMENT, complete=False if suffix == ".json" else None, text="")
    if suffix == ".json":
        return _inspect_json(source, size)
    head = source.read(MAX_TEXT_LENGTH)
    if head.startswith(b"PK\x03\x04"):
        import zipfile  # slow to import, and a job may never write one

        return Contents(FileKind.DATA, zipfile.is_zipfile(source))
    if head[8:10] == b'{"' and int.from_bytes(head[:8], "little") < 100_000_000:
        return Contents(FileKind.DATA, _safetensors_is_complete(source, size, int.from_bytes(head[:8], "little")))
    if head[:3] in (b"\x80\x04\x95", b"\x80\x05\x95"):  # a pickle, which ends with the opcode STOP
        source.seek(-1, os.SEEK_END)
        return Contents(FileKind.DATA, source.read(1) == b".")
    if head.startswith(b"\x93NUMPY\x01"):
        return Contents(FileKind.DATA, _npy_is_complete(head, size))
    if suffix not in DOCUMENT_SUFFIXES and any(signature in head[:64] for signature in _TRACKER_SIGNATURES):
        return Contents(FileKind.LOG)
    line = head.decode(errors="replace").strip()
    text = line if size < MAX_TEXT_LENGTH and line.isprintable() else None
    return Contents(
        FileKind.DOCUMENT if suffix in DOCUMENT_SUFFIXES or name.startswith(".") else FileKind.DATA, text=text
    )


def _inspect_json(source: IO[bytes], size: int) -> Contents:
    if size > MAX_JSON_SIZE:
        return Contents(FileKind.DOCUMENT)
    text = source.read().decode(errors="replace").strip()
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        # Other faults, such as several values in one file, say nothing about its end.
        cut = text.startswith(("{", "[")) and (error.pos >= len(text) or not text.endswith(("}", "]")))
        return Contents(FileKind.DOCUMENT, complete=False if cut else None)
    except (ValueError, RecursionError):
        return Contents(FileKind.DOCUMENT)
    return Contents(FileKind.DOCUMENT, True, has_step=isinstance(value, dict) and not _STEP_KEYS.isdisjoint(value))


def _safetensors_is_complete(source: IO[bytes], size: int, header_size: int) -> bool | None:
    if size < 8 + header_size:
        return False
    source.seek(8)
    try:
        header = json.loads(source.read(header_size))
        ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
        return size >= 8 + header_size + max(ends, default=0)
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _npy_is_complete(head: bytes, size: int) -> bool | None:
    header_size = 10 + int.from_bytes(head[8:10], "little")
    if size < header_size:
        return False
    found = re.search(rb"'descr': '.[biufc](\d+)'.*'shape': \(([\d, ]*)\)", head)
    if not found:  # records or objects
        return None
    return size >= header_size + int(found[1]) * math.prod(map(int, re.findall(rb"\d+", found[2])))
