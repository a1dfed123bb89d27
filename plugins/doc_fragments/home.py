"""The options by which our modules are told about a node's home."""


class ModuleDocFragment:
    DOCUMENTATION = """
options:
  home:
    description: The value of C(muster_home).
    type: str
    required: true
  scratch:
    description: The value of C(muster_scratch).
    type: str
  node:
    description: The node's name in the inventory.
    type: str
    required: true
"""
