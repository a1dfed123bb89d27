"""Ansible looks here for the documentation of the action of the same name."""

DOCUMENTATION = """
module: logs
short_description: One step of the role C(muster.cluster.logs)
description: An action for Muster's own roles.
extends_documentation_fragment: muster.cluster.role_step
author: The Muster maintainers
"""
