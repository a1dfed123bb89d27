"""The one option of our actions."""


class ModuleDocFragment:
    DOCUMENTATION = """
options:
  step:
    description: The step to take. Steps may change between releases.
    type: str
    required: true
notes:
  - Use the role, which runs the steps in order. C(ansible-doc -t role) shows its variables.
"""
