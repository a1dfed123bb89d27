"""Ansible looks here for the documentation of the action of the same name."""

DOCUMENTATION = """
module: ofed
short_description: One step of the role C(muster.cluster.ofed)
description:
  - Use the role, which runs these steps in order and documents their variables.
options:
  step:
    description: V(install) installs packages if asked to, V(read) probes each node and V(judge) compares them all.
    type: str
    required: true
    choices: [install, read, judge]
author: The Muster maintainers
"""

EXAMPLES = """
- name: The RDMA stack is sound
  ansible.builtin.import_role:
    name: muster.cluster.ofed
"""
