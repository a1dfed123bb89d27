"""A copy of the inventory that shows each host's final variables while an inventory plugin is still running.

A plugin's host variables override group variables, so the plugin must not set anything that the user sets. But Ansible
shows a plugin neither group_vars/ and host_vars/ nor the inventory files after its own. Working on a copy also means
that a source that fails halfway adds no hosts.
"""

import contextlib
import os
from typing import Any

from ansible import constants, context
from ansible.errors import AnsibleError
from ansible.inventory.data import InventoryData
from ansible.inventory.host import Host
from ansible.inventory.manager import InventoryManager
from ansible.parsing.dataloader import DataLoader
from ansible.plugins.loader import inventory_loader
from ansible.vars.manager import VariableManager

from .inventory_context import command_line_playbooks, inventory_files, inventory_sources


class StagedInventory:
    """Records an inventory plugin's writes. `commit` applies them to the real inventory."""

    def __init__(self, inventory: InventoryData, loader: DataLoader, path: str) -> None:
        self.loader = loader
        self._real = inventory
        self._writes: list[tuple[str, tuple[Any, ...]]] = []
        sources, files = inventory_sources(), inventory_files()
        self._later = files[files.index(path) + 1 :] if path in files else []
        folders = [*(sources if path in files else [path]), *_playbook_folders()]
        self.manager = InventoryManager(loader, folders, parse=False)
        self.data: InventoryData = self.manager._inventory
        _copy(inventory, self.data)
        self.data.current_source = path  # gives new hosts their `inventory_dir`
        self._variables = VariableManager(loader, self.manager)
        self._variables.safe_basedir = False  # until a play starts, the base directory is only the current one

    def read_later_files(self) -> None:
        """Read the later static files. Scripts and plugins may call APIs, so they are skipped. Errors are ignored."""
        for path in self._later:
            with contextlib.suppress(AnsibleError, OSError):
                if path.endswith(tuple(constants.YAML_FILENAME_EXTENSIONS)):
                    inventory_loader.get("ansible.builtin.yaml").parse(self.data, self.loader, path)
                elif not os.access(path, os.X_OK):
                    inventory_loader.get("ansible.builtin.ini").parse(self.data, self.loader, path)
        self.data.reconcile_inventory()

    def variables(self, host: str) -> dict[str, Any]:
        """Return a host's untemplated variables, including extra variables."""
        return self._variables.get_vars(host=self.data.hosts[host], include_hostvars=False)

    def get_host(self, host: str) -> Host:
        return self.data.hosts[host]

    def add_group(self, group: str) -> str:
        return self._write("add_group", group)

    def add_host(self, host: str, group: str) -> str:
        return self._write("add_host", host, group)

    def add_child(self, group: str, child: str) -> bool:
        return self._write("add_child", group, child)

    def set_variable(self, host: str, name: str, value: Any) -> None:
        self._write("set_variable", host, name, value)

    def commit(self) -> None:
        for method, arguments in self._writes:
            getattr(self._real, method)(*arguments)

    def _write(self, method: str, *arguments: Any) -> Any:
        self._writes.append((method, arguments))
        return getattr(self.data, method)(*arguments)


def _playbook_folders() -> list[str]:
    paths = [context.CLIARGS.get("basedir"), *command_line_playbooks()]
    return [os.path.abspath(path) for path in paths if path and os.path.exists(path)]


def _copy(source: InventoryData, target: InventoryData) -> None:
    for name, host in source.hosts.items():
        target.add_host(name)
        target.hosts[name].vars = dict(host.vars)
    for name in source.groups:
        target.add_group(name)
    for name, group in source.groups.items():
        copy = target.groups[name]
        copy.vars, copy.priority = dict(group.vars), group.priority
        for child in group.child_groups:
            copy.add_child_group(target.groups[child.name])
        for host in group.hosts:
            copy.add_host(target.hosts[host.name])
    target.reconcile_inventory()
