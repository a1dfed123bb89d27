"""The inventory as a play will see it, while it is still being read.

A plugin's host variables beat group variables, so the plugin must not set what the user sets anywhere. Yet Ansible
shows a plugin neither group_vars/ and host_vars/ nor the files after its own. Working on a copy also means that a
source which fails half-way leaves nothing behind.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from ansible import constants, context
from ansible.errors import AnsibleError
from ansible.inventory.data import InventoryData
from ansible.inventory.host import Host
from ansible.inventory.manager import IGNORED, InventoryManager
from ansible.parsing.dataloader import DataLoader
from ansible.plugins.loader import inventory_loader
from ansible.utils.path import unfrackpath
from ansible.vars.manager import VariableManager


class StagedInventory:
    """A copy that takes the writes of an inventory plugin. They reach the real inventory only with `commit`."""

    def __init__(self, inventory: InventoryData, loader: DataLoader, path: str) -> None:
        self.loader = loader
        self._real = inventory
        self._writes: list[tuple[str, tuple[Any, ...]]] = []
        named = context.CLIARGS.get("inventory") or constants.DEFAULT_HOST_LIST
        sources = [unfrackpath(source, follow=False) for source in named if source and os.path.exists(source)]
        files = [file for source in sources for file in _files(source)]
        self._later = files[files.index(path) + 1 :] if path in files else []
        folders = [*(sources if path in files else [path]), *_playbook_folders()]
        self.manager = InventoryManager(loader, folders, parse=False)
        self.data: InventoryData = self.manager._inventory
        _copy(inventory, self.data)
        self.data.current_source = path  # gives new hosts their `inventory_dir`
        self._variables = VariableManager(loader, self.manager)
        self._variables.safe_basedir = False  # until a play starts, that is merely the current folder

    def read_later_files(self) -> None:
        """Static files only, since scripts and plugins may call services. Ansible reports their errors in turn."""
        for path in self._later:
            with contextlib.suppress(AnsibleError, OSError):
                if path.endswith(tuple(constants.YAML_FILENAME_EXTENSIONS)):
                    inventory_loader.get("ansible.builtin.yaml").parse(self.data, self.loader, path)
                elif not os.access(path, os.X_OK):
                    inventory_loader.get("ansible.builtin.ini").parse(self.data, self.loader, path)
        self.data.reconcile_inventory()

    def variables(self, host: str) -> dict[str, Any]:
        """Untemplated, and with the extra variables."""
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


def _files(source: str) -> Iterator[str]:
    """In the order in which Ansible reads them."""
    if not os.path.isdir(source):
        yield source
        return
    for name in sorted(os.listdir(source)):
        if not IGNORED.search(os.fsencode(name)):
            yield from _files(os.path.join(source, name))


def _playbook_folders() -> list[str]:
    playbooks = context.CLIARGS.get("args")
    paths = [context.CLIARGS.get("basedir"), *(playbooks if isinstance(playbooks, list | tuple) else ())]
    return [os.path.abspath(path) for path in paths if path and os.path.exists(path)]


def _copy(source: InventoryData, target: InventoryData) -> None:
    for name, host in source.hosts.items():
        target.add_host(name)
        target.hosts[name].vars = dict(host.vars)
    for name in source.groups:
        target.add_group(name)
    for name, group in source.groups.items():
        twin = target.groups[name]
        twin.vars, twin.priority = dict(group.vars), group.priority
        for child in group.child_groups:
            twin.add_child_group(target.groups[child.name])
        for host in group.hosts:
            twin.add_host(target.hosts[host.name])
    target.reconcile_inventory()
