#!/usr/bin/python
"""Ansible module that installs nanoGPT on a node and prepares its dataset."""

from __future__ import annotations

DOCUMENTATION = """
module: nanogpt_tree
short_description: Build a copy of nanoGPT with its data prepared
description:
  - The role C(muster.cluster.nanogpt) and a launch call this module. Use them, since they compute its options.
options:
  code:
    description: The code itself, or the repository and revision to fetch.
    type: dict
    required: true
  text:
    description: The text itself, or its location and checksum. Without it the dataset brings its own.
    type: dict
  dataset:
    description: The folder in nanoGPT's C(data) to prepare.
    type: str
    required: true
extends_documentation_fragment: [muster.cluster.home, muster.cluster.environment, muster.cluster.setup_step]
author: The Muster maintainers (!UNKNOWN)
"""

EXAMPLES = """
- name: Prepare the nodes to train nanoGPT
  ansible.builtin.import_role:
    name: muster.cluster.nanogpt
"""

RETURN = """
path:
  description: The folder that holds nanoGPT.
  type: str
  returned: success
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.common.home import ENVIRONMENT_OPTIONS, Home, is_ready
from ..module_utils.common.module_main import answer
from ..module_utils.environments.folders import STEP_OPTIONS
from ..module_utils.workloads.nanogpt import ensure_tree

OPTIONS = {
    **STEP_OPTIONS,
    **ENVIRONMENT_OPTIONS,
    "code": {"type": "dict", "required": True},
    "text": {"type": "dict"},
    "dataset": {"type": "str", "required": True},
}


def main() -> None:
    module = AnsibleModule(OPTIONS, supports_check_mode=True, required_one_of=[["environment", "venv"]])

    def build(params: dict[str, Any]) -> dict[str, Any]:
        home = Home.of(params)
        folder = home.root / params["folder"]
        if module.check_mode:
            return {"changed": not is_ready(folder), "path": str(folder)}
        python = home.environment(params) / "bin" / "python"
        return ensure_tree(folder, python, params["code"], params["text"], params["dataset"], params["logins"])

    answer(module, build)


if __name__ == "__main__":
    main()
