"""Ansible looks here for the documentation of the action of the same name."""

DOCUMENTATION = """
module: ofed
short_description: One step of the role C(muster.cluster.ofed)
description: An action for Muster's own roles.
extends_documentation_fragment: muster.cluster.role_step
author: The Muster maintainers
"""
