"""Learn what a launch must know of a node."""

from __future__ import annotations

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.entry import answer
from ..module_utils.home import HOME_OPTIONS, Home
from ..module_utils.runs.survey import survey

DOCUMENTATION = """
module: run_survey
short_description: Learn what a launch must know of a node
description:
  - Probes the node, and finds its live runs and what it lacks. It changes nothing.
  - Muster's roles call this module. Its options may change between releases, so use the roles.
extends_documentation_fragment: muster.cluster.home
options:
  wish:
    description: What the launch will need.
    type: dict
    required: true
author: The Muster maintainers
"""

OPTIONS = {**HOME_OPTIONS, "wish": {"type": "dict", "required": True}}


def work(params: dict[str, Any]) -> dict[str, Any]:
    return {"survey": survey(Home.of(params), params["wish"])}


if __name__ == "__main__":
    answer(AnsibleModule(OPTIONS, supports_check_mode=True), work)
