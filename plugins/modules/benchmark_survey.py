"""Learn what a benchmark must know of a node."""

from __future__ import annotations

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.benchmark.facts import gather_facts
from ..module_utils.common.home import ENVIRONMENT_OPTIONS, HOME_OPTIONS, Home
from ..module_utils.common.module_main import answer

DOCUMENTATION = """
module: benchmark_survey
short_description: Learn what a benchmark must know of a node
description:
  - Probes the node, and finds its live runs and its tools. It changes nothing.
  - Muster's roles call this module. Its options may change between releases, so use the roles.
extends_documentation_fragment: [muster.cluster.home, muster.cluster.environment]
author: The Muster maintainers
"""


def work(params: dict[str, Any]) -> dict[str, Any]:
    home = Home.of(params)
    return {"survey": gather_facts(home, home.environment(params))}


if __name__ == "__main__":
    answer(AnsibleModule({**HOME_OPTIONS, **ENVIRONMENT_OPTIONS}, supports_check_mode=True), work)
