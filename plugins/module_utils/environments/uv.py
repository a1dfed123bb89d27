"""Install the pinned version of uv from its wheel in the user's index, without root, pip or curl."""

from __future__ import annotations

import hashlib
import html
import io
import platform
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from ..common.errors import MusterError
from .download import download
from .folders import build_once
from .indexes import Indexes, index_url, local_path, merged
from .url_credentials import logins_in, without_logins

VERSION = "0.13.15"
PYPI = "https://pypi.org/simple"

# The SHA-256 of each wheel by its platform tag, for each kind of machine.
WHEELS = {
    "x86_64": {
        "manylinux2014_x86_64.manylinux_2_17_x86_64": (
            "58264a947daa2a6da71cd7d63542c0cb3369e70aec905fa13d936d7c67c93b28"
        ),
        "musllinux_1_1_x86_64": "cbcd4a8fac06e9877de0351aca0dc0a5960cbf4fb56a4033cdc294ffa5e63a18",
    },
    "aarch64": {
        "manylinux2014_aarch64.manylinux_2_17_aarch64.musllinux_1_1_aarch64": (
            "90cdd39dec3db716a6cfcc3b90747c380c47ec5b5996f3c68df472f58ec34e77"
        ),
        "manylinux_2_28_aarch64": "7f8d136d62775710dbcf4b00b784ffbee59151d6f6a68e5dc832505290fb4086",
    },
}


def pinned_uv(tools: Path, sources: Sequence[Indexes]) -> Path:
    """Return the path of uv, downloading it on first use."""
    program = tools / f"uv-{VERSION}" / "uv"

    def unpack() -> dict[str, Any]:
        with zipfile.ZipFile(io.BytesIO(_wheel(sources))) as wheel:
            program.write_bytes(wheel.read(f"uv-{VERSION}.data/scripts/uv"))
        program.chmod(0o755)
        return {"uv": VERSION}

    build_once(program.parent, unpack)
    return program


def _wheel(sources: Sequence[Indexes]) -> bytes:
    if platform.system() != "Linux" or platform.machine() not in WHEELS:
        raise MusterError(
            f"Muster builds environments on Linux for {' and '.join(WHEELS)}, and this node is "
            f"{platform.system()} on {platform.machine()}. Make one yourself and name it in launch_venv."
        )
    checksums = {f"uv-{VERSION}-py3-none-{tag}.whl": digest for tag, digest in WHEELS[platform.machine()].items()}
    settings = merged(sources)
    problems = []
    for listing in _listings(sources):
        access = (logins_in(listing), settings["certificates"], settings["trusted_hosts"])
        try:
            links = _links(listing, access)
            name = next((name for name in checksums if name in links), None)
            if name is None:
                raise MusterError(f"{listing}: does not have it")
            wheel, __ = download(links[name], *access)
            if hashlib.sha256(wheel).hexdigest() != checksums[name]:
                raise MusterError(f"{links[name]}: its SHA-256 is not that of the published wheel, so it was not used")
        except MusterError as problem:
            problems.append(f"  {without_logins(str(problem))}")
        else:
            return wheel
    advice = (
        f"Set PIP_INDEX_URL to an index that the node reaches, or put the wheel from `pip download uv=={VERSION}` "
        "in a folder on the node and name that in PIP_FIND_LINKS."
    )
    raise MusterError("\n".join([f"Could not get uv {VERSION}.", *problems, advice]))


def _listings(sources: Sequence[Indexes]) -> list[str]:
    """Return the index pages and directories to search for uv.

    The first source is the requirements file, whose index may hold little besides torch. So the controller's or the
    node's index is searched too.
    """
    settings, machines = merged(sources), merged(sources[1:])
    indexes = [] if settings["no_index"] else [machines["index"] or PYPI, settings["index"], *settings["extra"]]
    if settings["index"] and not machines["index"]:
        indexes = indexes[1:] + ([] if machines["no_index"] else indexes[:1])  # PyPI last: it may be unreachable
    pages = [index_url(index, settings["variables"]).rstrip("/") + "/uv/" for index in indexes if index]
    return list(dict.fromkeys([*settings["find_links"], *pages]))


def _links(listing: str, access: tuple[dict[str, str], str, list[str]]) -> dict[str, str]:
    """Return the URLs of the files on an index page or in a directory, by file name."""
    folder = local_path(listing)
    if folder and folder.is_dir():
        if not (folder / "index.html").exists():
            return {file.name: file.as_uri() for file in folder.iterdir()}
        listing = (folder / "index.html").as_uri()
    page, base = download(listing, *access)
    targets = re.findall(r"""href=["']?([^"'#\s>]+)""", page.decode(errors="replace"))
    urls = [urljoin(base, html.unescape(target)) for target in targets if VERSION in target]
    return {unquote(urlsplit(url).path.rpartition("/")[2]): url for url in urls}
