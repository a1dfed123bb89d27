"""Prepare nanoGPT on a node: fetch the code, patch it to run on CPUs too, and tokenize the data."""

from __future__ import annotations

import base64
import hashlib
import io
import re
import shutil
import tarfile
from pathlib import Path
from typing import Any, TypedDict

from ..common.errors import MusterError
from ..common.home import node_path
from ..environments.download import download
from ..environments.folders import build_once, output_of
from ..environments.repositories import check_out
from ..environments.url_credentials import Logins, masking

# train.py assumes a GPU when it is distributed. The patches keep line numbers, so tracebacks match upstream's, and have
# no effect when `device` is a GPU. A fork that has changed these lines is not patched.
CPU_CHANGES = {
    r"""^( +device = f['"]cuda:\{\w+\}['"])(?= *(#|$))""": r"\1 if 'cuda' in device else device",
    r"^( +)(torch\.cuda\.set_device\(device\))": r"\1if 'cuda' in device: \2",
    r"(\bdevice_ids=\[\w+\])(?=[,)])": r"\1 if 'cuda' in device else None",
}

# prepare.py imports requests even when it has nothing to download, and a user's own environment may lack it.
RUN_PREPARE = """
import importlib.util, os, runpy, sys, types
if not importlib.util.find_spec("requests"):
    sys.modules["requests"] = types.ModuleType("requests")
sys.argv = sys.argv[1:]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Origin(TypedDict):
    """The source of the code or the text: either content that the controller sent, or a location to fetch."""

    content: str  # in base64, or empty; the code is a tar archive
    place: str  # a URL without its login, or a path on the node
    pin: str  # the code's git revision or the text's SHA-256, or empty


def ensure_tree(
    folder: Path, python: Path, code: Origin, text: Origin | None, dataset: str, logins: Logins
) -> dict[str, Any]:
    def fill() -> dict[str, Any]:
        if code["content"]:
            _unpack(code["content"], folder)
        else:
            _check_out(code, folder, logins)
        _allow_cpu(folder / "train.py")
        data = folder / "data" / dataset
        if not data.is_dir():
            raise MusterError(f"This nanoGPT has no folder data/{dataset}. Check dataset in nanogpt_args.")
        if text:
            (data / "input.txt").write_bytes(checked_text(_read(text, logins), text["pin"]).encode())
        if text or not (data / "train.bin").exists():
            _prepare(python, folder, data)
        return {"repository": code["place"], "revision": code["pin"]}

    with masking([]):
        return {"changed": build_once(folder, fill), "path": str(folder)}


def checked_text(content: bytes, sha256: str) -> str:
    """Verify the text's checksum and encoding, and return it decoded."""
    if sha256 and (actual := hashlib.sha256(content).hexdigest()) != sha256:
        raise MusterError(
            f"nanogpt_data has the SHA-256 {actual}, not {sha256}. Its {len(content):,} bytes may be an error page or "
            "a download that was cut short. If it is the text that you mean, set nanogpt_data_sha256 to match."
        )
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise MusterError(f"nanogpt_data is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    if not text.strip():
        raise MusterError("nanogpt_data is empty. Give it a text to train on.")
    return text


def _unpack(content: str, folder: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(base64.b64decode(content))) as archive:
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)  # older Pythons have no filters
        archive.extractall(folder)


def _check_out(code: Origin, folder: Path, logins: Logins) -> None:
    if not shutil.which("git"):
        raise MusterError("This node has no git. Install it, or clone nanoGPT on the controller and set nanogpt_src.")
    advice = (
        "Check nanogpt_repo and nanogpt_ref. If the nodes cannot reach it, clone it on the controller and set "
        "nanogpt_repo to that folder."
    )
    check_out(code["place"], code["pin"], folder, logins, advice)


def _allow_cpu(script: Path) -> None:
    if not script.is_file():
        raise MusterError("nanogpt_repo or nanogpt_src has no train.py at its top. Name a copy of nanoGPT.")
    source = script.read_text("utf-8", "surrogateescape")
    if re.search(r"^device *=", source, re.MULTILINE):
        for pattern, change in CPU_CHANGES.items():
            source = re.sub(pattern, change, source, flags=re.MULTILINE)
        script.write_text(source, "utf-8", "surrogateescape")


def _read(text: Origin, logins: Logins) -> bytes:
    if text["content"]:
        return base64.b64decode(text["content"])
    if "://" not in text["place"]:
        if not node_path(text["place"]).is_file():
            raise MusterError(f"nanogpt_data: {text['place']} is a file neither on the controller nor on this node.")
        return node_path(text["place"]).read_bytes()
    try:
        return download(text["place"], logins)[0]
    except MusterError as problem:
        raise MusterError(
            f"Could not download the text from {problem}\nIf the nodes cannot reach it, save it on the controller "
            "and set nanogpt_data to that file."
        ) from None


def _prepare(python: Path, folder: Path, data: Path) -> None:
    if not python.exists():
        raise MusterError(f"{python} does not exist. Set launch_venv to a virtual environment on the nodes.")
    script = data / "prepare.py"
    command: list[str | Path] = [python, "-B", "-X", "utf8", "-c", RUN_PREPARE, script]
    output_of(command, f"{script.relative_to(folder)} failed", cwd=folder)
