"""Add a provider's machines to the inventory and set their host variables."""

import contextlib
import hashlib
import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ansible.errors import AnsibleError
from ansible.template import Templar, trust_as_template
from ansible.utils.display import Display

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed, natural_key
from ...module_utils.probe.facts import Facts
from ...module_utils.topology.overrides import PROBED, set_by_user
from ..ansible_ext.staged_inventory import StagedInventory
from ..providers import ssh_login
from ..providers.base import Listing, Machine, Provider
from . import payload
from .probing import explain, probe_hosts
from .values import compute_host_variables

GROUP = "cluster"
LOGIN_GROUP = "slurm_login"
UNAVAILABLE = "muster_unavailable"
# A copy of the login variables that the plugin set. In an exported inventory, it tells them from the user's.
LOGIN_VARIABLES = "muster_login"
CACHE_FORMAT = 1

Variables = dict[str, Any]


def fingerprint(*settings: object) -> str:
    """Hash the settings and the probe's code, so that editing the file or upgrading invalidates the cache."""
    return hashlib.sha256(f"{CACHE_FORMAT}{settings}".encode() + payload.script()).hexdigest()


class InventoryBuilder:
    """Adds hosts to a staged inventory. Muster's variables are set last, once all of the user's are known."""

    def __init__(self, staged: StagedInventory, listing: Listing, user: str | None, ssh_args: list[str]) -> None:
        self._staged, self._listing, self._user, self._ssh_args = staged, listing, user, ssh_args
        self._known_hosts = ssh_login.write_known_hosts(listing)
        self.hosts = {
            machine.name: machine for machine in sorted(listing.machines, key=lambda machine: natural_key(machine.name))
        }
        self.facts: dict[str, Facts] = {}
        self._facts_by_login: dict[str, Facts] = {}
        self._complete = bool(self.hosts)
        staged.add_group(GROUP)
        for host in self.hosts:
            if host in staged.data.groups:
                raise MusterError(f"{host} is the name of both a node and a group. Rename one of them.")
            staged.add_host(host, GROUP)
        if listing.login:
            staged.add_host(listing.login.name, staged.add_group(LOGIN_GROUP))
        staged.read_later_files()
        _warn(listing.warnings)

    def variables(self, host: str) -> Variables:
        """Return the user's variables for a host, with the connection variables that Muster adds."""
        variables = self._staged.variables(host)
        return variables | self._login(self.hosts[host], variables)

    def warn_of_unavailable(self) -> None:
        hosts_by_reason = defaultdict(list)
        for host, machine in self.hosts.items():
            if machine.unavailable and (reason := self.variables(host).get(UNAVAILABLE)):
                hosts_by_reason[reason].append(host)
        _warn([f"Cannot log in to {listed(hosts)}. {reason}" for reason, hosts in hosts_by_reason.items()])

    def probe(self, cached: dict[str, Facts], timeout: float, provider: Provider) -> None:
        all_hosts = {host: self.variables(host) for host in self.hosts}
        usable = {host: variables for host, variables in all_hosts.items() if not variables.get(UNAVAILABLE)}
        keys = {
            host: f"{host} {variables.get('ansible_host')} {variables.get('ansible_port')}"
            for host, variables in usable.items()
        }
        uncached = {
            host: Templar(self._staged.loader, variables)
            for host, variables in usable.items()
            if keys[host] not in cached
        }
        answers, errors = probe_hosts(uncached, timeout)
        _warn(explain(errors, provider.UNREACHABLE_ADVICE, provider.LOGIN_REFUSED_ADVICE))
        self.facts = {host: answers.get(host) or cached[keys[host]] for host in usable if host not in errors}
        self._facts_by_login = {keys[host]: facts for host, facts in self.facts.items()}
        self._complete &= not errors

    def provisional_variables(self) -> dict[str, Variables]:
        """Return each host's variables as `compose`, `groups` and `keyed_groups` see them."""
        probed, __ = self._probed(self._members())
        facts = {host: {"muster_facts": facts} for host, facts in self.facts.items()}
        return {host: self.variables(host) | probed[host] | facts.get(host, {}) for host in self.hosts}

    def set_variables(self) -> None:
        members = self._members()
        probed, warnings = self._probed(members)
        _warn(warnings)
        # A node that is still booting may get its missing address at any moment.
        self._complete &= not warnings
        for host, values in probed.items():
            login = self._login(self.hosts[host], members[host]) if host in self.hosts else {}
            for name, value in (login | values | {PROBED: values}).items():
                self._staged.set_variable(host, name, trust_plain_strings(value))
        if login_node := self._listing.login:
            for name, value in self._login(login_node, self._staged.variables(login_node.name)).items():
                self._staged.set_variable(login_node.name, name, trust_plain_strings(value))

    def cache_entry(self, config_hash: str) -> dict[str, Any]:
        """Return what to cache. It is empty while any node is unavailable, since that is likely to change soon."""
        if not self._complete or any(machine.unavailable for machine in self.hosts.values()):
            return {}
        entry = {"listing": asdict(self._listing), "facts": self._facts_by_login}
        return {"format_version": CACHE_FORMAT, "fingerprint": config_hash, **json.loads(json.dumps(entry))}

    def _members(self) -> dict[str, Variables]:
        return {host.name: self._staged.variables(host.name) for host in self._staged.data.groups[GROUP].get_hosts()}

    def _probed(self, members: dict[str, Variables]) -> tuple[dict[str, Variables], list[str]]:
        """Return each host's probed values that neither the user nor the provider has set, and warnings.

        Ranks span the whole group, so hosts from an earlier file can get new ones.
        """
        values, warnings = compute_host_variables(
            {host: Templar(self._staged.loader, variables) for host, variables in members.items()}, self.facts
        )
        probed = {}
        for host, variables in members.items():
            if host in self.hosts or PROBED in variables:
                overridden = {*set_by_user(variables), *(self.hosts[host].variables if host in self.hosts else ())}
                probed[host] = {
                    name: value
                    for name, value in (variables.get(PROBED, {}) | values[host]).items()
                    if name not in overridden
                }
        return probed, warnings

    def _login(self, machine: Machine, variables: Variables) -> Variables:
        templar = Templar(self._staged.loader, variables)
        return login_variables(
            machine, templar, user=self._user, ssh_args=self._ssh_args, known_hosts=self._known_hosts
        )


def login_variables(
    machine: Machine, templar: Templar, *, user: str | None, ssh_args: list[str], known_hosts: Path | None
) -> Variables:
    """Return the variables to add to the user's, which `templar` holds, so that Ansible can log in to the machine."""
    variables = dict(templar.available_variables)
    added = {name: value for name, value in machine.variables.items() if name not in variables}
    if machine.unavailable and "ansible_host" not in variables:
        added[UNAVAILABLE] = machine.unavailable
    else:
        added |= ssh_login.address_variables(machine, user, variables)
        with contextlib.suppress(AnsibleError):  # the probe hits the same error and reports it
            templar = templar.copy_with_new_env(available_variables=variables | added)
            added |= ssh_login.ssh_variables(templar, machine, ssh_args, known_hosts)
    if machine.instance_id:
        added[LOGIN_VARIABLES] = dict(added)
    if machine.details:
        added["muster_instance"] = machine.details
    return added


def trust_plain_strings(value: Any) -> Any:
    """Mark strings without template syntax as trusted, so that ansible-inventory omits `__ansible_unsafe`."""
    if isinstance(value, dict):
        return {key: trust_plain_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [trust_plain_strings(item) for item in value]
    return trust_as_template(value) if isinstance(value, str) and not {"{", "#"} & set(value) else value


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        Display().warning(warning)
