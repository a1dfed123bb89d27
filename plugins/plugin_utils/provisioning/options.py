"""Validate the provision_* variables and turn them into a ProvisionRequest."""

import math
from collections.abc import Collection
from dataclasses import replace
from decimal import Decimal

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ..ansible_ext.front_end import command_name
from ..ansible_ext.next_command import short_path
from ..config.settings import Settings, controller_path
from ..providers.base import CloudProvider
from ..providers.fleet_file import Fleet, read_fleet
from ..providers.request import ProvisionRequest

MAX_NODES = 1024
MIN_DURATION = 600
FOR_ALL_PROVIDERS = ("provision_confirm", "provision_timeout")


def read_request(
    settings: Settings, given: Collection[str], provider: CloudProvider, login: str | None
) -> ProvisionRequest:
    """Build the request. `given` names the variables that the user set, which override a fleet file."""
    path = controller_path(settings["provision_fleet"]) if settings["provision_fleet"] else None
    fleet = read_fleet(path) if path else Fleet()
    if unsupported := sorted(set(given) - {*FOR_ALL_PROVIDERS, *provider.VARIABLES}):
        raise MusterError(_unsupported_message(unsupported[0], provider.SERVICE))
    price = settings["provision_max_price"]
    if price is not None and not 0 < price < math.inf:
        raise MusterError(f"provision_max_price is {price:g}, but it must be dollars per node-hour, above 0.")
    if settings["provision_duration"] < MIN_DURATION:
        raise MusterError(
            f"provision_duration is in seconds, and must be at least {MIN_DURATION}. Four hours are 14400."
        )
    if settings["provision_disk_size"] < 1:
        raise MusterError("provision_disk_size is in GiB, and must be at least 1.")
    request = ProvisionRequest(
        nodes=fleet.nodes if path and "provision_nodes" not in given else settings["provision_nodes"],
        duration=settings["provision_duration"],
        max_price=None if price is None else Decimal(str(price)),
        types=fleet.types,
        locations=[settings["provision_location"]] if settings["provision_location"] else fleet.locations,
        hardware=fleet.hardware,
        image=settings["provision_image"],
        disk_size=settings["provision_disk_size"],
        check_capacity=settings["provision_check_capacity"],
        key_files=settings["provision_ssh_keys"] or [],
        login=login,
    )
    if settings["provision_type"]:
        request = replace(request, types=[settings["provision_type"]], hardware=Fleet().hardware)
    if path and not request.nodes and "provision_nodes" not in given:
        raise MusterError(
            f"{path} asks for nodes on demand, and Muster makes them at once. Say how many with provision_nodes."
        )
    if not 1 <= request.nodes <= MAX_NODES:
        raise MusterError(
            f"{request.nodes} nodes were asked for. Set provision_nodes to a number from 1 to {MAX_NODES}."
        )
    if path and fleet.ignored:
        request.notes.append(
            f"In {short_path(path)}, these have no effect: {listed(fleet.ignored)}. The inventory names the cluster."
        )
    return request


def _unsupported_message(name: str, service: str) -> str:
    reasons = {
        "provision_max_price": f"Muster gets no price in dollars from {service}, so provision_max_price cannot be "
        "enforced. Check the price with the vendor, and leave the variable out.",
        "provision_duration": (
            f"Nodes at {service} run until {command_name('teardown')}, "
            "so provision_duration cannot be enforced. Leave it out."
        ),
        "provision_fleet": "Muster makes a fleet file's VMs at Crusoe itself, so that they take your SSH key. Use an "
        "inventory with `source: crusoe`, such as inventories/crusoe.",
    }
    return reasons.get(name, f"{name} has no meaning for {service}. Leave it out.")
