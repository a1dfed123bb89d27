"""An action plugin that reads the play's inventory, which ansible-core gives no public way to reach."""

from collections.abc import Mapping
from typing import Any

from ansible.inventory.host import Host
from ansible.inventory.manager import InventoryManager
from ansible.template import Templar

from .action import NodeAction


class InventoryAction(NodeAction):
    """Each task runs in a forked worker, so changes to the inventory last only until the task ends."""

    def use_variables_of_group(self, name: str) -> None:
        """From now on, read variables as a member of the group would, even if it has no hosts."""
        if group := self._inventory.groups.get(name):
            member = Host("localhost")
            member.add_group(group)
            self.variables = self._task.get_variable_manager().get_vars(self._task.get_play(), member, self._task)
            self._templar.available_variables = self.variables

    def refresh_inventory(self) -> None:
        self._inventory.refresh_inventory()

    def add_host(self, name: str, group: str) -> None:
        self._inventory.add_host(name, self._inventory.add_group(group))

    def unset_host_variables(self, name: str, values: Mapping[str, Any]) -> None:
        """Remove those of the host's inventory variables that have these values."""
        host = self._inventory.hosts[name]
        host.vars = {key: value for key, value in host.vars.items() if key not in values or values[key] != value}

    def host_variables(self, name: str) -> dict[str, Any] | None:
        """Return the untemplated variables that this play gives a host, or None if it is not in the inventory."""
        if (host := self._inventory.hosts.get(name)) is None:
            return None
        return self._task.get_variable_manager().get_vars(self._task.get_play(), host)

    def templar_for(self, variables: dict[str, Any]) -> Templar:
        return Templar(self._loader, variables)

    @property
    def _inventory(self) -> InventoryManager:
        return self._task.get_variable_manager()._inventory
