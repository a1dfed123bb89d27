"""Lets one node log in to the others for the length of a run.

The private key never leaves the node that made it. Its public half and the others' host keys travel through the
controller, so every login is checked both ways.
"""

from __future__ import annotations

import contextlib
import os
import pwd
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict
from urllib.parse import quote

from ..common.errors import MusterError
from ..common.files import locked, replacing
from ..environments.folders import output_of

KEY = "mpirun-key"
# sshd checks a key only at the login, so this does not limit a run. It bounds what a crashed node leaves behind.
VALID_FOR = 24 * 3600


class Login(TypedDict):
    """How to reach a node's sshd from its peers."""

    user: str
    port: int
    host_keys: list[str]  # "ssh-ed25519 AAAA..."


def describe_login(address: str) -> Login:
    """On a node that is to be logged in to, at its own `address`."""
    port = int(os.environ.get("SSH_CONNECTION", "22").split()[-1])
    failure = f"mpirun needs sshd at {address} port {port}, and none answers there"
    listing = output_of(["ssh-keyscan", "-T", "30", "-p", str(port), address], failure)
    keys = [line.partition(" ")[2] for line in listing.splitlines() if not line.startswith("#")]
    if not keys:
        raise MusterError(failure)
    return {"user": pwd.getpwuid(os.getuid()).pw_name, "port": port, "host_keys": keys}


def make_key(folder: Path) -> str:
    """On the node that runs mpirun. Returns the public half."""
    remove_key(folder)
    output_of(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", folder / KEY], "ssh-keygen failed")
    return (folder / f"{KEY}.pub").read_text().strip()


def remove_key(folder: Path) -> None:
    for name in (KEY, f"{KEY}.pub"):
        (folder / name).unlink(missing_ok=True)


def admit(public_key: str, tag: str, valid_for: float = VALID_FOR) -> None:
    """Nodes may share a home, so `tag` must name the node as well as the run."""
    expiry = time.strftime("%Y%m%d%H%M", time.localtime(time.time() + valid_for))
    line = f'restrict,expiry-time="{expiry}" {public_key}'.encode() + _ending(tag)
    # First, so that the user's last line needs no newline added, and the file ends up as it was.
    _rewrite(lambda lines: [line, *_without(lines, tag)])


def revoke(tag: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if _ending(tag) in _authorized_keys().read_bytes():
            _rewrite(lambda lines: _without(lines, tag))


def _authorized_keys() -> Path:
    return Path(pwd.getpwuid(os.getuid()).pw_dir, ".ssh", "authorized_keys").resolve()


def _ending(tag: str) -> bytes:
    return f" muster:{quote(tag)}\n".encode()


def _without(lines: list[bytes], tag: str) -> list[bytes]:
    return [line for line in lines if not line.endswith(_ending(tag))]


def _rewrite(change: Callable[[list[bytes]], list[bytes]]) -> None:
    path = _authorized_keys()
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with locked(path.with_name(".muster-lock")):
        before, mode = (path.read_bytes(), path.stat().st_mode & 0o777) if path.exists() else (b"", 0o600)
        with replacing(path, mode) as out:
            out.writelines(change(before.splitlines(keepends=True)))
            out.flush()
            os.fsync(out.fileno())  # a crash must not leave the user's keys in an empty file
