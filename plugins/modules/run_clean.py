"""Measure and remove what Muster keeps on a node."""

from __future__ import annotations

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.entry import answer
from ..module_utils.home import HOME_OPTIONS, Home
from ..module_utils.runs import cleaning

DOCUMENTATION = """
module: run_clean
short_description: Measure and remove what Muster keeps on a node
description:
  - Removes the runs that it is told have ended, and whatever no remaining run uses.
  - Muster's roles call this module. Its options may change between releases, so use the roles.
extends_documentation_fragment: muster.cluster.home
options:
  ended:
    description: The ids of runs that have ended on all their nodes.
    type: list
    elements: str
    required: true
  unused:
    description: Whether unused environments and sources go too.
    type: bool
    required: true
  only:
    description: Remove these of the paths found. Without it, nothing is removed.
    type: list
    elements: str
author: The Muster maintainers
"""

OPTIONS = {
    **HOME_OPTIONS,
    "ended": {"type": "list", "elements": "str", "required": True},
    "unused": {"type": "bool", "required": True},
    "only": {"type": "list", "elements": "str"},
}


def work(params: dict[str, Any]) -> dict[str, Any]:
    home, ended = Home.of(params), set(params["ended"])
    if params["only"] is None:
        return {"items": cleaning.measure(home, ended, params["unused"])}
    return {"changed": cleaning.remove(home, ended, params["unused"], params["only"])}


if __name__ == "__main__":
    answer(AnsibleModule(OPTIONS, supports_check_mode=True), work)
