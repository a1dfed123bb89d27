#!/usr/bin/python
"""Ansible module that finds all_reduce_perf on a node, or builds it."""

from __future__ import annotations

DOCUMENTATION = """
module: nccl_build
short_description: Find all_reduce_perf, or build it
description:
  - Builds with MPI, for the node's GPUs, against the NCCL of the job's environment.
  - Muster's roles call this module. Its options may change between releases, so use the roles.
extends_documentation_fragment: [muster.cluster.home, muster.cluster.environment]
options:
  spec:
    description: The variables of the role C(muster.cluster.nccl_tests).
    type: dict
    required: true
  logins:
    description: The credentials that were taken out of the repository's URL, by site.
    type: dict
    default: {}
  secrets:
    description: The passwords in O(logins), for Ansible to mask.
    type: list
    elements: str
    default: []
author: The Muster maintainers (!UNKNOWN)
"""

EXAMPLES = """
- name: Use the role, which calls this module
  ansible.builtin.import_role:
    name: muster.cluster.nccl_tests
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.benchmark.builds import ensure_build
from ..module_utils.common.home import ENVIRONMENT_OPTIONS, HOME_OPTIONS, Home
from ..module_utils.common.module_main import answer
from ..module_utils.environments.folders import STEP_OPTIONS

OPTIONS = {
    **HOME_OPTIONS,
    **ENVIRONMENT_OPTIONS,
    **{name: STEP_OPTIONS[name] for name in ("logins", "secrets")},
    "spec": {"type": "dict", "required": True},
}


def main() -> None:
    module = AnsibleModule(OPTIONS, supports_check_mode=True)

    def work(params: dict[str, Any]) -> dict[str, Any]:
        home = Home.of(params)
        return ensure_build(home, home.environment(params), params["spec"], params["logins"], module.check_mode)

    answer(module, work)


if __name__ == "__main__":
    main()
