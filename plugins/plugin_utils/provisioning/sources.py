"""How a play learns which provider the inventory names, even while that provider has no nodes."""

from pathlib import PurePath
from typing import Any

from ansible import context

from ...module_utils.common.errors import MusterError
from ..ansible_ext import desk
from ..ansible_ext.next_command import short_path
from ..providers.base import CloudProvider, Provider
from ..providers.registry import PROVIDERS
from ..text.names import listed

PLAYBOOKS = {"provision.yml", "teardown.yml", "muster.cluster.provision", "muster.cluster.teardown"}


def remember(path: str, provider: Provider) -> None:
    if isinstance(provider, CloudProvider):
        desk.put("rentals", _rentals() | {str(path): (type(provider), provider.options)})


def the_rental() -> CloudProvider:
    rentals = _rentals()
    if len(rentals) > 1:
        files = listed(map(short_path, rentals))
        raise MusterError(f"The inventory rents nodes in several places: {files}. Pass one of these files with -i.")
    if not rentals:
        sources = listed(name for name, kind in PROVIDERS.items() if issubclass(kind, CloudProvider))
        raise MusterError(
            f"The inventory names no provider. Pass one with -i, such as -i inventories/cloud: the sources {sources} "
            "have one. If a warning above says that an inventory could not be read, mend that first."
        )
    [(kind, options)] = rentals.values()
    return kind(options)


def nodes_are_about_to_change() -> bool:
    """Whether the command is provision.yml or teardown.yml, to which missing and booting nodes are no news."""
    playbooks = context.CLIARGS.get("args")
    return isinstance(playbooks, list | tuple) and {PurePath(name).name for name in playbooks or [""]} <= PLAYBOOKS


def _rentals() -> dict[str, tuple[type[CloudProvider], dict[str, Any]]]:
    return desk.get("rentals") if desk.path("rentals").exists() else {}
