"""Ansible looks here for the documentation of the action of the same name."""

DOCUMENTATION = """
module: health
short_description: One step of the role C(muster.cluster.health)
description:
  - Use the role, which runs these steps in order and documents their variables.
options:
  step:
    description:
      - V(choose) checks the variables, V(read) probes each node, and V(report) compares them all.
      - With C(health_second_call), V(pair) gives each node its neighbours and V(reach) tries them.
    type: str
    required: true
    choices: [choose, read, pair, reach, report]
author: The Muster maintainers
"""

EXAMPLES = """
- name: The nodes are healthy
  ansible.builtin.import_role:
    name: muster.cluster.health
"""
