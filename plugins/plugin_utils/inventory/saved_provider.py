"""Save a cloud provider's settings in the inventory, and load them in the provision and teardown roles.

They are a variable of the group `cluster`, so they exist while the cluster has no hosts, and they survive an export
with `ansible-inventory --list --export`. That is how AWX passes an inventory to a job. Credentials are never among
them: the play reads those from its own environment.
"""

import json
from typing import Any, NamedTuple

from ansible.inventory.data import InventoryData

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ..ansible_ext.inventory_context import inventory_files
from ..ansible_ext.inventory_errors import failures
from ..ansible_ext.next_command import short_path
from ..providers.base import CloudProvider
from ..providers.credentials import from_environment
from ..providers.http import check_api_url
from ..providers.registry import PROVIDERS
from ..providers.schema import SchemaError, validate
from .options import COMMON_OPTIONS, SOURCE_OPTIONS
from .populate import GROUP, trust_plain_strings

VARIABLE = "muster_providers"  # the settings of each inventory file, by its path
CLOUD_PROVIDERS = {name: kind for name, kind in PROVIDERS.items() if issubclass(kind, CloudProvider)}
_SCHEMA = {"*": {"source": str, "user?": str, **{f"{name}?": str for name in SOURCE_OPTIONS}}}


class SavedProvider(NamedTuple):
    file: str
    provider: CloudProvider

    @property
    def is_exported(self) -> bool:
        """Whether the settings came from an exported inventory, so that the plugin does not run in this process."""
        return self.file not in inventory_files()


def save_provider(inventory: InventoryData, file: str, source: str, options: dict[str, Any]) -> None:
    if source not in CLOUD_PROVIDERS:
        return
    if options["api_url"]:
        check_api_url(options["api_url"])  # it could hold a password
    names = (*COMMON_OPTIONS, *CLOUD_PROVIDERS[source].OPTIONS)
    settings = {"source": source} | {name: options[name] for name in names if options[name]}
    inventory.add_group(GROUP)
    saved = inventory.groups[GROUP].vars.get(VARIABLE, {})
    inventory.set_variable(GROUP, VARIABLE, {**saved, str(file): trust_plain_strings(settings)})


def load_provider(saved: Any) -> SavedProvider:
    """Create the inventory's one cloud provider from the value of `VARIABLE`."""
    saved = json.loads(json.dumps(saved or {}, default=str))  # without Ansible's tags
    try:
        validate(saved, _SCHEMA, VARIABLE)
    except SchemaError as error:
        raise MusterError(f"{error}. The inventory plugin sets this variable: remove your own value.") from None
    if len(saved) > 1:
        files = listed(map(short_path, saved))
        raise MusterError(f"The inventory names several providers, in {files}. Pass one of these files with -i.")
    if not saved:
        raise MusterError(
            "\n".join(failures())
            or "The inventory names no provider. Pass one with -i, such as -i inventories/cloud: the sources "
            f"{listed(CLOUD_PROVIDERS)} have one. If a warning above says that an inventory could not be read, fix "
            "that first. An inventory saved from `ansible-inventory --list` needs --export."
        )
    [(file, settings)] = saved.items()
    if not (kind := CLOUD_PROVIDERS.get(settings["source"])):
        raise MusterError(f"{VARIABLE} has the source {settings['source']}. Choose from {listed(CLOUD_PROVIDERS)}.")
    options = {name: settings.get(name) for name in (*COMMON_OPTIONS, *kind.OPTIONS)}
    options["api_url"] = options["api_url"] or from_environment("MUSTER_API_URL")
    return SavedProvider(file, kind(options))
