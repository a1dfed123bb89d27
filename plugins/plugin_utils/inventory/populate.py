"""From a provider's machines to hosts with variables."""

import contextlib
import hashlib
import json
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from ansible.errors import AnsibleError
from ansible.template import Templar, trust_as_template
from ansible.utils.display import Display

from ...module_utils.common.errors import MusterError
from ...module_utils.probe.facts import Facts
from ..providers import ssh_login
from ..providers.base import Listing, Machine, Provider
from ..text.names import listed, natural_key
from ..topology.overrides import PROBED, set_by_user
from . import payload
from .probing import explain, probe_hosts
from .staging import StagedInventory
from .values import work_out

GROUP = "cluster"
LOGIN_GROUP = "slurm_login"
UNAVAILABLE = "muster_unavailable"
CACHE_FORMAT = 1

Variables = dict[str, Any]


def fingerprint(*settings: object) -> str:
    """A cache entry is of no use once the file has been edited, or an upgrade has changed the probe."""
    return hashlib.sha256(f"{CACHE_FORMAT}{settings}".encode() + payload.script()).hexdigest()


class InventoryBuilder:
    """Our variables are set last, when all of the user's are known: those of constructed groups too."""

    def __init__(self, preview: StagedInventory, listing: Listing, user: str | None, ssh_args: list[str]) -> None:
        self._preview, self._listing, self._user, self._ssh_args = preview, listing, user, ssh_args
        self._known_hosts = ssh_login.write_known_hosts(listing)
        self.hosts = {own.name: own for own in sorted(listing.machines, key=lambda own: natural_key(own.name))}
        self.facts: dict[str, Facts] = {}
        self._facts_by_login: dict[str, Facts] = {}
        self._complete = bool(self.hosts)
        preview.add_group(GROUP)
        for host in self.hosts:
            if host in preview.data.groups:
                raise MusterError(f"{host} is the name of both a node and a group. Rename one of them.")
            preview.add_host(host, GROUP)
        if listing.login:
            preview.add_host(listing.login.name, preview.add_group(LOGIN_GROUP))
        preview.read_later_files()
        _warn(listing.warnings)

    def variables(self, host: str) -> Variables:
        """The user's variables, and ours for logging in."""
        own = self._preview.variables(host)
        return own | self._login(self.hosts[host], own)

    def warn_of_unavailable(self) -> None:
        alike = defaultdict(list)
        for host, machine in self.hosts.items():
            if machine.unavailable and (reason := self.variables(host).get(UNAVAILABLE)):
                alike[reason].append(host)
        _warn([f"Cannot log in to {listed(hosts)}. {reason}" for reason, hosts in alike.items()])

    def probe(self, cached: dict[str, Facts], timeout: float, provider: Provider) -> None:
        everyone = {host: self.variables(host) for host in self.hosts}
        usable = {host: own for host, own in everyone.items() if not own.get(UNAVAILABLE)}
        keys = {host: f"{host} {own.get('ansible_host')} {own.get('ansible_port')}" for host, own in usable.items()}
        new = {host: Templar(self._preview.loader, own) for host, own in usable.items() if keys[host] not in cached}
        answers, errors = probe_hosts(new, timeout)
        _warn(explain(errors, provider.NO_ANSWER, provider.KEY_REFUSED))
        self.facts = {host: answers.get(host) or cached[keys[host]] for host in usable if host not in errors}
        self._facts_by_login = {keys[host]: facts for host, facts in self.facts.items()}
        self._complete &= not errors

    def provisional_variables(self) -> dict[str, Variables]:
        """What `compose`, `groups` and `keyed_groups` see."""
        probed, _ = self._probed(self._members())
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
                self._preview.set_variable(host, name, _plain(value))
        if gateway := self._listing.login:
            for name, value in self._login(gateway, self._preview.variables(gateway.name)).items():
                self._preview.set_variable(gateway.name, name, _plain(value))

    def cache_entry(self, stamp: str) -> dict[str, Any]:
        """Empty while a node is missing, since that is about to change."""
        if not self._complete or any(machine.unavailable for machine in self.hosts.values()):
            return {}
        entry = {"listing": asdict(self._listing), "facts": self._facts_by_login}
        return {"format_version": CACHE_FORMAT, "fingerprint": stamp, **json.loads(json.dumps(entry))}

    def _members(self) -> dict[str, Variables]:
        return {host.name: self._preview.variables(host.name) for host in self._preview.data.groups[GROUP].get_hosts()}

    def _probed(self, members: dict[str, Variables]) -> tuple[dict[str, Variables], list[str]]:
        """Our values that the user has not set. Ranks span the group, so an earlier file's hosts can get new ones."""
        values, warnings = work_out(
            {host: Templar(self._preview.loader, own) for host, own in members.items()}, self.facts
        )
        probed = {}
        for host, own in members.items():
            if host in self.hosts or PROBED in own:
                stated = set_by_user(own)
                probed[host] = {
                    name: v for name, v in (own.get(PROBED, {}) | values[host]).items() if name not in stated
                }
        return probed, warnings

    def _login(self, machine: Machine, own: Variables) -> Variables:
        ours = {name: value for name, value in machine.variables.items() if name not in own}
        ours |= {"muster_instance": machine.details} if machine.details else {}
        if machine.unavailable and "ansible_host" not in own:
            return ours | {UNAVAILABLE: machine.unavailable}
        ours |= ssh_login.address_variables(machine, self._user, own)
        with contextlib.suppress(AnsibleError):  # the probe meets the same error, and reports it
            templar = Templar(self._preview.loader, own | ours)
            ours |= ssh_login.ssh_variables(templar, machine, self._ssh_args, self._known_hosts)
        return ours


def _plain(value: Any) -> Any:
    """ansible-inventory wraps untrusted text in `__ansible_unsafe`, which is needless where no template can hide."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return trust_as_template(value) if isinstance(value, str) and not {"{", "#"} & set(value) else value


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        Display().warning(warning)
