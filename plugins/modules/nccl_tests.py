"""Ansible looks here for the documentation of the action of the same name."""

DOCUMENTATION = """
module: nccl_tests
short_description: One step of the role C(muster.cluster.nccl_tests)
description:
  - Use the role, which runs these steps in order and documents their variables.
options:
  step:
    description: V(build) makes the job's environment, then finds or builds C(all_reduce_perf).
    type: str
    required: true
    choices: [build]
author: The Muster maintainers
"""

EXAMPLES = """
- name: The nodes have all_reduce_perf
  ansible.builtin.import_role:
    name: muster.cluster.nccl_tests
"""
