"""Ansible looks here for the documentation of the action of the same name."""

DOCUMENTATION = """
module: node_setup
short_description: One step of the roles C(venv), C(nanogpt) and C(smoke)
description: An action for Muster's own roles.
extends_documentation_fragment: muster.cluster.role_step
author: The Muster maintainers
"""
