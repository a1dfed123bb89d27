"""Read what is new in a run on a node."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.entry import answer
from ..module_utils.runs import control

DOCUMENTATION = """
module: run_read
short_description: Read what is new in a run on a node
description:
  - Can wait for the run to start, print or end, and can ask it to stop.
  - Muster's roles call this module. Its options may change between releases, so use the roles.
options:
  folder:
    description: The run's folder on this node.
    type: str
    required: true
  id:
    description: The run's id.
    type: str
    required: true
  offset:
    description: Read the log from this byte on.
    type: int
    default: 0
  newest:
    description: Read no more than this many of the newest bytes; 0 for all.
    type: int
    default: 0
  wait:
    description: What to wait for, and for how long.
    type: dict
  stop:
    description: Ask the job to stop first.
    type: bool
    default: false
  dumps:
    description: Return the stacks and flight-recorder dumps of a run that has ended.
    type: bool
    default: false
author: The Muster maintainers
"""

OPTIONS = {
    "folder": {"type": "str", "required": True},
    "id": {"type": "str", "required": True},
    "offset": {"type": "int", "default": 0},
    "newest": {"type": "int", "default": 0},
    "wait": {"type": "dict"},
    "stop": {"type": "bool", "default": False},
    "dumps": {"type": "bool", "default": False},
}


def work(params: dict[str, Any]) -> dict[str, Any]:
    folder = Path(params["folder"])
    changed = params["stop"] and control.stop(folder, params["id"])
    if params["wait"]:
        control.wait(folder, params["id"], offset=params["offset"], **params["wait"])
    news = control.news(folder, params["id"], params["offset"], params["newest"])
    ended = news and news["view"]["state"]["ending"]
    return {"changed": changed, "news": news, "dumps": control.dumps(folder) if ended and params["dumps"] else {}}


if __name__ == "__main__":
    answer(AnsibleModule(OPTIONS, supports_check_mode=True), work)
