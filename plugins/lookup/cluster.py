"""A lookup for the `hosts:` of Muster's plays, which fails if the inventory has no cluster."""

DOCUMENTATION = """
name: cluster
short_description: The hosts of the group C(cluster), or an error when there are none
description:
  - Ansible skips a play that matches no host and exits 0. As a play's C(hosts), this lookup fails instead.
  - The hosts come in natural order, so node 0 is normally the first to be started.
options:
  _terms:
    description: With V(jobs), the result is the host of the group C(slurm_login) where there is one.
author: The Muster maintainers (!UNKNOWN)
"""

EXAMPLES = """
- name: Train
  hosts: "{{ query('muster.cluster.cluster') }}"
  roles: [muster.cluster.launch]
"""

RETURN = """
_list:
  description: The names of the hosts in the group C(cluster) that C(--limit) leaves.
  type: list
  elements: str
"""

from typing import Any, NoReturn

from ansible.errors import AnsibleParserError
from ansible.plugins.lookup import LookupBase

from ..module_utils.common.names import natural_key
from ..plugin_utils.ansible_ext.inventory_context import is_syntax_check
from ..plugin_utils.ansible_ext.inventory_errors import abort, failures


def _refuse(message: str) -> NoReturn:
    """Ansible would follow a raised error with an excerpt of the playbook, which is not at fault."""
    abort(AnsibleParserError(message))


class LookupModule(LookupBase):
    def run(self, terms: list[Any], variables: dict[str, Any], **kwargs: Any) -> list[str]:
        if is_syntax_check():
            return ["cluster"]
        members = list(variables["groups"].get("cluster", ()))
        if not members:
            _refuse(
                "\n".join(failures())
                or "The inventory has no hosts in the group 'cluster'. Pass one with -i, such as -i inventories/local; "
                "if a warning above says that an inventory could not be read, fix that first."
            )
        logins = variables["groups"].get("slurm_login")
        if logins and "jobs" in terms and variables.get("launch_backend") != "ssh":
            if logins[0] not in variables["ansible_play_hosts_all"]:
                _refuse(
                    "Slurm chooses a job's nodes, so --limit cannot. Use launch_nodes, or --nodelist or --exclude in "
                    "launch_slurm_options."
                )
            return [logins[0]]
        chosen = set(members) & set(variables["ansible_play_hosts_all"])
        if not chosen:
            _refuse("--limit leaves no host of the group 'cluster'. Name at least one of its hosts.")
        return sorted(chosen, key=natural_key)
