from __future__ import annotations

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.entry import answer
from ..module_utils.environments.folders import is_ready
from ..module_utils.home import HOME_OPTIONS, Home

DOCUMENTATION = """
module: node_setup
short_description: One step of C(setup.yml) or of the roles C(venv), C(nanogpt) and C(smoke)
description:
  - Use the playbook or the roles, which run these steps in order and document their variables.
  - On the node, the action uses the module of this name to learn which folders are not built yet.
options:
  step:
    description: A V(plan_*) step works out once what all nodes need. V(build) then builds what a node lacks.
    type: str
    required: true
    choices: [plan_job, plan_venv, plan_nanogpt, plan_smoke, build]
author: The Muster maintainers
"""

EXAMPLES = """
- name: The Python environment is ready
  ansible.builtin.import_role:
    name: muster.cluster.venv
"""

RETURN = """
folders:
  description: The absolute paths of what the job needs, the environment first.
  type: list
  elements: str
  returned: by V(build)
"""


def look(params: dict[str, Any]) -> dict[str, Any]:
    root = Home.of(params).root
    return {
        "missing": [folder for folder in params["folders"] if not is_ready(root / folder)],
        "paths": [str(root / folder) for folder in params["folders"]],
    }


if __name__ == "__main__":
    options = {**HOME_OPTIONS, "folders": {"type": "list", "elements": "str", "required": True}}
    answer(AnsibleModule(options, supports_check_mode=True), look)
