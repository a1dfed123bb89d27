"""From the provision_* variables to a Wish."""

import math
from collections.abc import Collection
from dataclasses import replace
from decimal import Decimal

from ...module_utils.common.errors import MusterError
from ..ansible_ext.next_command import short_path
from ..config.settings import Settings, controller_path
from ..providers.base import CloudProvider
from ..providers.fleet_file import Fleet, read_fleet
from ..providers.request import ProvisionRequest
from ..text.names import listed

MAX_NODES = 1024
SHORTEST = 600
FOR_ALL_PROVIDERS = ("provision_confirm", "provision_timeout")


def read_wish(
    settings: Settings, given: Collection[str], provider: CloudProvider, login: str | None
) -> ProvisionRequest:
    """`given` names the variables that the user has set. They win over a fleet file."""
    path = controller_path(settings["provision_fleet"]) if settings["provision_fleet"] else None
    fleet = read_fleet(path) if path else Fleet()
    for name in sorted(set(given) - {*FOR_ALL_PROVIDERS, *provider.WISHES}):
        raise MusterError(_not_taken(name, provider.SERVICE))
    price = settings["provision_max_price"]
    if price is not None and not 0 < price < math.inf:
        raise MusterError(f"provision_max_price is {price:g}, but it must be dollars per node-hour, above 0.")
    if settings["provision_duration"] < SHORTEST:
        raise MusterError(f"provision_duration is in seconds, and must be at least {SHORTEST}. Four hours are 14400.")
    wish = ProvisionRequest(
        nodes=fleet.nodes if path and "provision_nodes" not in given else settings["provision_nodes"],
        duration=settings["provision_duration"],
        max_price=None if price is None else Decimal(str(price)),
        types=fleet.types,
        locations=[settings["provision_location"]] if settings["provision_location"] else fleet.locations,
        hardware=fleet.hardware,
        image=settings["provision_image"],
        key_files=settings["provision_ssh_keys"] or [],
        login=login,
    )
    if settings["provision_type"]:
        wish = replace(wish, types=[settings["provision_type"]], hardware=Fleet().hardware)
    if path and not wish.nodes and "provision_nodes" not in given:
        raise MusterError(
            f"{path} asks for nodes on demand, and Muster makes them at once. Say how many with provision_nodes."
        )
    if not 1 <= wish.nodes <= MAX_NODES:
        raise MusterError(f"{wish.nodes} nodes were asked for. Set provision_nodes to a number from 1 to {MAX_NODES}.")
    if path and fleet.ignored:
        wish.remarks.append(
            f"In {short_path(path)}, these have no effect: {listed(fleet.ignored)}. The inventory names the cluster."
        )
    return wish


def _not_taken(name: str, service: str) -> str:
    reasons = {
        "provision_max_price": f"Muster gets no price in dollars from {service}, so provision_max_price cannot be "
        "enforced. Check the price with the vendor, and leave the variable out.",
        "provision_duration": f"Nodes at {service} run until teardown.yml, so provision_duration cannot be enforced. "
        "Leave it out.",
        "provision_fleet": "Muster makes a fleet file's VMs at Crusoe itself, so that they take your SSH key. Use an "
        "inventory with `source: crusoe`, such as inventories/crusoe.",
    }
    return reasons.get(name, f"{name} has no meaning for {service}. Leave it out.")
