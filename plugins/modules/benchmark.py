"""Ansible looks here for the documentation of the action of the same name."""

DOCUMENTATION = """
module: benchmark
short_description: One step of the role C(muster.cluster.benchmark)
description:
  - Use the role, which runs these steps in order and documents their variables.
options:
  step:
    description: The step to take.
    type: str
    required: true
    choices: [request, survey, admit, setup, plan, introduce, start, collect, report]
author: The Muster maintainers
"""

EXAMPLES = """
- name: The fabric is as fast as it should be
  ansible.builtin.import_role:
    name: muster.cluster.benchmark
"""
