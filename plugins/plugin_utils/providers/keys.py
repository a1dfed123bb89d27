"""Read the user's SSH public keys, and build the startup script that authorizes them on a new node."""

import re
import shlex
from pathlib import Path

from ...module_utils.common.errors import MusterError
from ..config.settings import controller_path

# ssh tries the matching private keys by default.
DEFAULT_KEY_FILES = ("id_ed25519.pub", "id_ecdsa.pub", "id_rsa.pub", "id_ed25519_sk.pub", "id_ecdsa_sk.pub")
PUBLIC_KEY = re.compile(r"((?:ssh|ecdsa|sk)-[\w@.-]+)\s+(AAAA[A-Za-z0-9+/]{60,}=*)(\s.*)?")

SCRIPT = """#!/bin/bash
set -e
user={user}
id "$user" >/dev/null 2>&1 || useradd --create-home --shell /bin/bash "$user"
folder=$(getent passwd "$user" | cut -d: -f6)/.ssh
mkdir -p -m 700 "$folder"
for key in {keys}; do
  grep -qsxF "$key" "$folder/authorized_keys" || printf '\\n%s\\n' "$key" >>"$folder/authorized_keys"
done
chmod 600 "$folder/authorized_keys"
chown "$user" "$folder" "$folder/authorized_keys"
"""


def public_keys(files: list[str], vendor_default: str | None = None) -> list[str]:
    """Return the keys in `files`. Without any, use ssh's default keys and the one in the vendor's config."""
    defaults = [
        *([controller_path(vendor_default)] if vendor_default else []),
        *(Path.home() / ".ssh" / name for name in DEFAULT_KEY_FILES),
    ]
    paths = [controller_path(name) for name in files] or [path for path in defaults if path.is_file()]
    if not paths:
        raise MusterError(
            "There is no public key in ~/.ssh, so nothing could log in to new nodes. Make one with `ssh-keygen`, or "
            "name yours with provision_ssh_keys."
        )
    return list(dict.fromkeys(key for path in paths for key in _read(path)))


def startup_script(user: str, keys: list[str]) -> str:
    return SCRIPT.format(user=shlex.quote(user), keys=shlex.join(keys))


def _read(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise MusterError(
            f"The public key {path} cannot be read: {error.strerror}. Check provision_ssh_keys."
        ) from None
    keys = [PUBLIC_KEY.fullmatch(text) for line in lines if (text := line.strip()) and not text.startswith("#")]
    if not keys or not all(keys):
        raise MusterError(
            f"{path} does not hold OpenSSH public keys, one to a line. In provision_ssh_keys, name the file that ends "
            "in .pub, never the private key."
        )
    return [f"{key[1]} {key[2]}" for key in keys if key]
