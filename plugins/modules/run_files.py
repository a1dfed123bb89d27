"""Offer a run's files for fetching."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.entry import answer
from ..module_utils.parcels import pack
from ..module_utils.runs import outputs

DOCUMENTATION = """
module: run_files
short_description: Offer a run's files for fetching
description:
  - Lists them with their digests, packs small ones, or notes that the checkpoint is home.
  - Muster's roles call this module. Its options may change between releases, so use the roles.
options:
  folder:
    description: The run's folder on this node.
    type: str
    required: true
  action:
    description: What to do.
    type: str
    required: true
    choices: [list, pack, mark]
  paths:
    description: For C(list), relative to the working folder. Without it, the checkpoint is listed.
    type: list
    elements: str
  files:
    description: For C(pack), the digest, path and size of each file.
    type: list
    elements: list
  parcel:
    description: For C(pack), the file to write.
    type: str
  mark:
    description: For C(mark), what C(list) returned under that name.
    type: str
author: The Muster maintainers
"""

OPTIONS = {
    "folder": {"type": "str", "required": True},
    "action": {"type": "str", "required": True, "choices": ["list", "pack", "mark"]},
    "paths": {"type": "list", "elements": "str"},
    "files": {"type": "list", "elements": "list"},
    "parcel": {"type": "str"},
    "mark": {"type": "str"},
}


def work(params: dict[str, Any]) -> dict[str, Any]:
    folder = Path(params["folder"])
    if params["action"] == "list":
        return {"offer": outputs.offer(folder, params["paths"])}
    if params["action"] == "pack":
        with open(params["parcel"], "wb") as out:
            pack(out, params.pop("files"))
    else:
        outputs.mark_fetched(folder, params["mark"])
    return {"changed": True}


if __name__ == "__main__":
    answer(AnsibleModule(OPTIONS, supports_check_mode=True), work)
