"""Document the module options that locate the job's Python environment."""


class ModuleDocFragment:
    DOCUMENTATION = """
options:
  environment:
    description: The job's environment, relative to O(home).
    type: str
  venv:
    description: The value of C(launch_venv), in place of O(environment).
    type: str
"""
