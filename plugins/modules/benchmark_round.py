"""Play a node's part in one round of a benchmark."""

from __future__ import annotations

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.benchmark import agent
from ..module_utils.benchmark.rounds import rounds_folder
from ..module_utils.common.home import HOME_OPTIONS, Home
from ..module_utils.common.module_main import answer

DOCUMENTATION = """
module: benchmark_round
short_description: Play a node's part in one round of a benchmark
description:
  - The tests run apart from SSH, under an agent that ends with the round.
  - Muster's roles call this module. Its options may change between releases, so use the roles.
extends_documentation_fragment: muster.cluster.home
options:
  do:
    description: V(introduce) prepares for mpirun, V(start) starts the agent and V(collect) waits for it.
    type: str
    required: true
    choices: [introduce, start, collect]
  round:
    description: Names the round's folder.
    type: str
    required: true
  address:
    description: For V(introduce), where mpirun will log in. Left out on the node that runs mpirun.
    type: str
  orders:
    description: For V(start), the tests.
    type: dict
  token:
    description: For V(start), what the agents know each other by.
    type: str
  since:
    description: For V(collect), the seconds since the last agent was started.
    type: float
author: The Muster maintainers
"""

OPTIONS = {
    **HOME_OPTIONS,
    "do": {"type": "str", "required": True, "choices": ["introduce", "start", "collect"]},
    "round": {"type": "str", "required": True},
    "address": {"type": "str"},
    "orders": {"type": "dict"},
    "token": {"type": "str", "no_log": True},
    "since": {"type": "float"},
}


def work(params: dict[str, Any]) -> dict[str, Any]:
    folder = rounds_folder(Home.of(params)) / params["round"]
    if params["do"] == "introduce":
        return agent.introduce(folder, params["address"])
    if params["do"] == "collect":
        return {"accounts": agent.collect(folder, params["node"], params["since"])}
    agent.start(folder, params["orders"], params["token"])
    return {"changed": True}


if __name__ == "__main__":
    answer(AnsibleModule(OPTIONS), work)
