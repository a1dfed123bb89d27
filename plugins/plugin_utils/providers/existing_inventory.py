"""Provider for `source: inventory`: reuse the hosts that earlier inventory sources added."""

from ansible import constants
from ansible.inventory.manager import InventoryManager

from ...module_utils.common.errors import MusterError
from .base import Listing, Machine, Provider
from .hosts import entries


class ExistingInventory(Provider):
    OPTIONS = ("hosts",)

    def listing(self, existing_inventory: InventoryManager) -> Listing:
        if patterns := entries(self.options["hosts"]):
            for pattern in patterns:
                if pattern[0] not in "!&" and not existing_inventory.get_hosts([pattern]):
                    raise MusterError(f"`hosts` has {pattern}, which matches no host or group of the earlier sources.")
            names = [host.name for host in existing_inventory.get_hosts(patterns)]
        else:
            names = existing_inventory.get_groups_dict().get("cluster") or [
                name for name in existing_inventory.hosts if name not in constants.LOCALHOST
            ]
        if not names:
            raise MusterError(
                "`source: inventory` found no hosts in the sources before this one. Pass the other source first with "
                "-i or, in a folder, give it a name that sorts first, such as 10-hosts.yml beside 20-muster.yml."
            )
        return Listing([Machine(str(name)) for name in names])
