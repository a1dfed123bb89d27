"""The code that runs on nodes: `module_utils` as the package `muster_node`, and what jobs find on their path."""

import base64
import functools
import hashlib
import io
import zipfile
from pathlib import Path

from ..config.settings import ROLES

_FILES = {
    prefix + str(path.relative_to(folder)): path.read_bytes()
    for prefix, folder in (("muster_node/", Path(__file__).parents[2] / "module_utils"), ("", ROLES / "launch/files"))
    for path in sorted(folder.rglob("*.py"))
}

# Worked out on import, which Ansible does once, before it forks a process for each task and host.
VERSION = hashlib.sha256(b"\0".join(name.encode() + b"\0" + text for name, text in _FILES.items())).hexdigest()[:16]


@functools.cache
def packed() -> str:
    """A zip file, in base 64."""
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, text in _FILES.items():
            archive.writestr(name, text)
    return base64.b64encode(out.getvalue()).decode()
