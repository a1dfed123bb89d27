"""Document the `step` option of Muster's action plugins."""


class ModuleDocFragment:
    DOCUMENTATION = """
options:
  step:
    description: The step to run. Steps may change between releases.
    type: str
    required: true
notes:
  - Use the role, which runs the steps in order. C(ansible-doc -t role) shows its variables.
"""
