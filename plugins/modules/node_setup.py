#!/usr/bin/python
"""Document the action plugin `node_setup`. Ansible reads an action's documentation from the module of the same name."""

DOCUMENTATION = """
module: node_setup
short_description: Run one step of the roles venv, nanogpt and smoke
description: An action plugin that is internal to Muster's roles.
extends_documentation_fragment: muster.cluster.role_step
options:
  target:
    description: What to build. V(job) is all that a launch needs.
    type: str
    choices: [job, venv, nanogpt, smoke]
author: The Muster maintainers (!UNKNOWN)
"""

EXAMPLES = """
- name: Use the role, which runs the steps in order
  ansible.builtin.import_role:
    name: muster.cluster.venv
"""
