"""Pack the code that runs on nodes: `module_utils` as the package `muster_node`, and the training library."""

import base64
import functools
import hashlib
import io
import zipfile
from pathlib import Path

_COLLECTION = Path(__file__).parents[3]
# Each folder of the collection that goes to nodes, and its path there under lib/<version>/.
_FOLDERS = {
    "plugins/module_utils": "muster_node",
    "training_library/aliases": "aliases",
    "training_library/hooks": "hooks",
    "training_library/muster": "python/muster",
    "training_library/muster_preload": "python/muster_preload",
}
_FILES = {
    f"{target}/{path.relative_to(_COLLECTION / source)}": path.read_bytes()
    for source, target in _FOLDERS.items()
    for path in sorted((_COLLECTION / source).rglob("*.py"))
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
