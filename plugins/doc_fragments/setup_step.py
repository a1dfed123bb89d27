"""Document the options that all set-up modules share."""


class ModuleDocFragment:
    DOCUMENTATION = """
options:
  folder:
    description: The folder to build, relative to O(home). One that is ready is never changed.
    type: str
    required: true
  logins:
    description: The credentials that were taken out of URLs, by site.
    type: dict
    default: {}
  secrets:
    description: Every password or token in the other options, for Ansible to mask.
    type: list
    elements: str
    default: []
"""
