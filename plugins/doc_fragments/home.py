"""Document the module options that locate `muster_home` on a node."""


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
