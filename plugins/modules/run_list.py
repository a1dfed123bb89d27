"""List a node's runs."""

from __future__ import annotations

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.entry import answer
from ..module_utils.home import HOME_OPTIONS, Home
from ..module_utils.runs.state import views

DOCUMENTATION = """
module: run_list
short_description: List a node's runs
description:
  - Reads their states, and tells which still have processes. It changes nothing.
  - Muster's roles call this module. Its options may change between releases, so use the roles.
extends_documentation_fragment: muster.cluster.home
author: The Muster maintainers
"""

OPTIONS = HOME_OPTIONS


def work(params: dict[str, Any]) -> dict[str, Any]:
    return {"runs": views(Home.of(params))}


if __name__ == "__main__":
    answer(AnsibleModule(OPTIONS, supports_check_mode=True), work)
