"""Values that one task leaves for the next.

Ansible runs each task of each host in a process of its own. Registered variables could carry these values, but they
are copied to every host, templated on each read and printed with -v. The desk is a private folder inside Ansible's
own temporary one, which goes when the playbook ends.
"""

import pickle
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ansible import constants


def path(topic: str, node: str = "") -> Path:
    folder = Path(constants.DEFAULT_LOCAL_TMP, "muster")
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder / f"{topic}@{quote(node, safe='')}"


def put(topic: str, value: Any, node: str = "") -> None:
    path(topic, node).write_bytes(pickle.dumps(value))


def get(topic: str, node: str = "") -> Any:
    return pickle.loads(path(topic, node).read_bytes())
