"""Inventory plugin that lists a provider's nodes, probes them and sets their host variables."""

DOCUMENTATION = """
name: nodes
short_description: The nodes of a cluster, with their ranks, fabric addresses, GPUs and RDMA devices
description:
  - Lists nodes, puts them in the group C(cluster) and probes them in parallel.
  - Sets C(node_rank), C(fabric_interface), C(fabric_address), C(fabric_kind), C(gpu_count) and C(ib_devices), except
    where you set them yourself. On a node with GPUs, C(gpu_vendor) is V(nvidia) or V(amd).
  - A node that is booting or unreachable stays in the group, with a warning.
  - For a cloud provider, sets the group variable C(muster_providers), from which the provision and teardown roles read
    the provider's settings. It holds no credentials.
  - The file's name must end in C(muster.yml).
  - In O(compose), O(groups) and O(keyed_groups), C(muster_facts) holds what M(muster.cluster.probe) returns.
extends_documentation_fragment:
  - ansible.builtin.constructed
  - ansible.builtin.inventory_cache
options:
  plugin:
    description: Marks the file as this plugin's.
    type: str
    required: true
    choices: [muster.cluster.nodes]
  source:
    description:
      - Where the nodes come from. It is required.
      - V(hosts) takes them from O(hosts) or O(hostfile).
      - V(inventory) takes the hosts of earlier inventory sources.
      - V(sfcompute) takes the instances of O(partition), with the token in E(SF_BEARER_TOKEN) or E(SF_API_KEY).
      - V(crusoe) takes the VMs of O(partition), with the credentials of Crusoe's own tools.
      - V(elice) takes the VMs of the virtual cluster O(cluster), with the credentials of C(eci).
      - V(dstack) takes the instances of O(fleet), with the credentials of C(dstack).
      - V(slurm) takes the nodes of O(partition), and puts O(login) in the group C(slurm_login).
    type: str
  hosts:
    description:
      - For V(hosts), up to 4096 entries of the form C([user@]host[:port]), with ranges such as C(gpu-[01-16]).
      - For V(inventory), groups or host patterns. The default is the group C(cluster) if it has hosts, and otherwise
        every host but localhost.
    type: raw
  hostfile:
    description:
      - For V(hosts), the path of an MPI or DeepSpeed hostfile, in place of O(hosts).
      - Its order gives C(node_rank), and its C(slots) give C(launch_nproc_per_node).
    type: str
  partition:
    description: The InfiniBand partition's name, id or path, or the Slurm partition's name.
    type: str
  workspace:
    description: The SF Compute workspace, where several have a partition of that name.
    type: str
  pool:
    description: The SF Compute pool that pays for the instances. By default theirs, or one named as the partition.
    type: str
  project:
    description: The Crusoe or dstack project, if not the default one.
    type: str
  profile:
    description: The table to read in C(~/.crusoe/config).
    type: str
  cluster:
    description: The Elice virtual cluster's name or id.
    type: str
  subnet:
    description: The Elice subnet for new VMs. By default that of the cluster's VMs, or the one that C(eci) uses.
    type: str
  fleet:
    description: The dstack fleet's name.
    type: str
  login:
    description: The Slurm login node, as C([user@]host[:port]). By default this machine is one.
    type: str
  api_url:
    description: Replaces the provider's own address. It must use HTTPS, unless it is on loopback.
    type: str
    env:
      - name: MUSTER_API_URL
  user:
    description: The login for hosts that have no C(ansible_user). Providers default to the login of their images.
    type: str
  ssh_args:
    description: More arguments for ssh, for the probe and for the plays. A string or a list.
    type: raw
  probe:
    description: Log in to the nodes while the inventory is read. Plays probe for themselves either way.
    type: bool
    default: true
  probe_timeout:
    description: Seconds to wait for one node's facts.
    type: float
    default: 45
author: The Muster maintainers (!UNKNOWN)
"""

EXAMPLES = """
# cloud.muster.yml
plugin: muster.cluster.nodes
source: sfcompute
partition: training
user: root
---
# rack.muster.yml
plugin: muster.cluster.nodes
source: hosts
hosts: [node-a, "gpu-[01-16]"]
ssh_args: -J gateway.example.com
keyed_groups:
  - key: gpu_count
    prefix: gpus
"""

import contextlib
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ansible.errors import AnsibleError, AnsibleParserError
from ansible.inventory.data import InventoryData
from ansible.parsing.dataloader import DataLoader
from ansible.plugins.inventory import BaseInventoryPlugin, Cacheable, Constructable

from ..module_utils.common.errors import MusterError
from ..plugin_utils.ansible_ext import inventory_errors
from ..plugin_utils.ansible_ext.inventory_context import command_line_playbooks, option_names

# The methods import the rest, since a checkout loads this plugin for every inventory.
if TYPE_CHECKING:
    from ..plugin_utils.ansible_ext.staged_inventory import StagedInventory
    from ..plugin_utils.inventory.populate import InventoryBuilder
    from ..plugin_utils.providers.base import Provider

FILE_NAMES = ("muster.yml", "muster.yaml")
PROVISIONING_PLAYBOOKS = {"provision.yml", "teardown.yml", "muster.cluster.provision", "muster.cluster.teardown"}


def _is_provisioning() -> bool:
    """Return whether the command only provisions or tears down, so that missing nodes need no probe or warning."""
    names = {Path(playbook).name for playbook in command_line_playbooks()}
    return bool(names) and names <= PROVISIONING_PLAYBOOKS


def _is_ours(path: str) -> bool:
    """Return whether the file is meant for this plugin, even if it has a wrong name or is not valid YAML."""
    if not (path.endswith((".yml", ".yaml")) and Path(path).is_file()):
        return False
    text = Path(path).read_text("utf-8-sig", errors="replace")
    if re.search(r"""(?m)^plugin: *["']?muster\.cluster\.nodes\b""", text):
        return True
    return path.endswith(FILE_NAMES) and bool(re.search(r"(?m)^source: +\w", text)) and "plugin:" not in text


class InventoryModule(BaseInventoryPlugin, Constructable, Cacheable):
    NAME = "muster.cluster.nodes"

    def verify_file(self, path: str) -> bool:
        """Where this plugin comes first in `enable_plugins`, it also checks -e and the syntax of all other sources."""
        if inventory_errors.extra_variables_can_fail() or inventory_errors.read_error(path):
            return True
        return super().verify_file(path) and (path.endswith(FILE_NAMES) or _is_ours(path))

    def parse(self, inventory: InventoryData, loader: DataLoader, path: str, cache: bool = True) -> None:
        inventory_errors.abort_on_bad_extra_variables(loader)
        if fault := inventory_errors.read_error(path):
            inventory_errors.report_failure(path, fault)
            return
        if not (_is_ours(path) or (path.endswith(FILE_NAMES) and self._is_named_in(loader.load_from_file(path)))):
            raise AnsibleParserError(f"It has no `plugin: {self.NAME}`.")  # Ansible goes on to its other plugins
        super().parse(inventory, loader, path, cache)
        inventory_errors.forget_failure(path)
        try:
            self._read(inventory, loader, path, cache)
        except (MusterError, OSError, AnsibleError) as error:
            inventory_errors.report_failure(path, error)

    def _is_named_in(self, config: Any) -> bool:
        """For a file whose text does not show it: one that is encrypted, indented or JSON."""
        return isinstance(config, dict) and config.get("plugin") == self.NAME

    def _read(self, inventory: InventoryData, loader: DataLoader, path: str, use_cache: bool) -> None:
        from ..plugin_utils.ansible_ext.staged_inventory import StagedInventory
        from ..plugin_utils.inventory.options import check_switches
        from ..plugin_utils.inventory.saved_provider import save_provider

        if not path.endswith(FILE_NAMES):
            raise MusterError(f"{self.NAME} reads only files whose names end in muster.yml. Rename {path}.")
        if not self._is_named_in(loader.load_from_file(path, cache="none")):
            raise MusterError(f"Its first line must be `plugin: {self.NAME}`.")
        config = self._read_config_data(path)
        check_switches(config)
        provider = self._provider(config)
        # This is saved even if the listing fails, so that teardown.yml can still remove a broken cluster.
        save_provider(inventory, path, self.get_option("source"), provider.options)
        self.inventory = staged = StagedInventory(inventory, loader, path)  # Constructable writes to it too
        self._populate(staged, provider, config, path, use_cache)
        staged.commit()

    def _provider(self, config: dict[str, Any]) -> "Provider":
        from ..plugin_utils.inventory.options import COMMON_OPTIONS, SOURCE_OPTIONS, choose_provider

        kind = choose_provider(self.get_option("source"), config, option_names(self))
        options = {name: self.templar.template(self.get_option(name)) for name in (*COMMON_OPTIONS, *SOURCE_OPTIONS)}
        return kind(json.loads(json.dumps(options, default=str)))  # without Ansible's tags

    def _populate(
        self, staged: "StagedInventory", provider: "Provider", config: dict[str, Any], path: str, use_cache: bool
    ) -> None:
        from ..plugin_utils.inventory.populate import InventoryBuilder, fingerprint
        from ..plugin_utils.providers.base import Listing
        from ..plugin_utils.providers.ssh_login import split_ssh_args

        options, changing, cache_key = provider.options, _is_provisioning(), self.get_cache_key(path)
        ssh_args, config_hash = split_ssh_args(options["ssh_args"]), fingerprint(config, options)
        cached = self.cache.get(cache_key, {}) if use_cache and not changing and self.get_option("cache") else {}
        if cached.get("fingerprint") != config_hash:
            cached = {}
        if cached and provider.CACHE_LISTING:
            listing = Listing.from_json(cached["listing"])
        else:
            listing = provider.listing(staged.manager)

        builder = InventoryBuilder(
            staged, replace(listing, warnings=[]) if changing else listing, options["user"], ssh_args
        )
        remaining_compose = {host: self._compose_login(builder, host) for host in builder.hosts}
        probing = self.get_option("probe") and provider.PROBE
        if not changing:
            builder.warn_of_unavailable()
            if probing:
                builder.probe(cached.get("facts", {}), self.get_option("probe_timeout"), provider)
        if any(self.get_option(name) for name in ("compose", "groups", "keyed_groups")):
            for host, variables in builder.provisional_variables().items():
                # A node that is down has no probed values, which must not fail the whole source.
                strict = self.get_option("strict") and (host in builder.facts or not probing)
                self._set_composite_vars(remaining_compose[host], variables, host, strict)
                self._add_host_to_composed_groups(self.get_option("groups"), variables, host, strict)
                self._add_host_to_keyed_groups(self.get_option("keyed_groups"), variables, host, strict)
        builder.set_variables()
        if self.get_option("cache"):
            self.cache[cache_key] = {} if changing else builder.cache_entry(config_hash)

    def _compose_login(self, builder: "InventoryBuilder", host: str) -> dict[str, str]:
        """Set the `ansible_*` entries of `compose` early, because the probe needs them. Return the other entries."""
        remaining = dict(self.get_option("compose"))
        for name in [name for name in remaining if name.startswith("ansible_")]:
            with contextlib.suppress(AnsibleError):  # it may need a probed value
                self.inventory.set_variable(host, name, self._compose(remaining[name], builder.variables(host)))
                del remaining[name]
        return remaining
