"""Parse a dstack fleet file as a request for Crusoe VMs."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed
from ..config.dstack_files import read_dstack_file
from ..config.dstack_resources import Hardware, check_keys, mapping, names, read_range, read_resources

SUPPORTED_KEYS = {"type", "nodes", "placement", "backends", "regions", "instance_types", "resources", "spot_policy"}
# These only affect dstack's scheduler or other backends, so ignoring them gives the same VMs.
IGNORED_KEYS = {"name", "blocks", "idle_duration", "retry", "tags", "backend_options"}
# A Crusoe type has a fixed set of disks.
IGNORED_RESOURCES = {"resources.shm_size", "resources.disk"}
# Crusoe's list of types does not give these.
REFUSED_RESOURCES = {"resources.gpu.total_memory", "resources.gpu.compute_capability"}

# How Crusoe writes them: h100-80gb-sxm-ib.8x and us-east1-a.
CRUSOE_FORMS = {"instance_types": r".+\.[0-9]+x", "regions": r"[a-z]+-[a-z]+[0-9]+-[a-z]"}
# Words in a fleet's name that stand for another cloud, or for hardware that only it has.
OTHER_CLOUDS = {
    *("aws", "ec2", "efa", "gcp", "gke", "tcpx", "tcpxo", "a3mega", "a3high", "tpu", "azure", "oci"),
    *("lambda", "nebius", "runpod", "vastai", "vultr", "verda", "hotaisle", "cloudrift", "digitalocean"),
}

MAKE_WITH_DSTACK = "Make this one with `dstack apply`, and list it with `source: dstack`."
KUBERNETES = (
    "A Kubernetes fleet rents nothing: it picks nodes of a pool that is already there, and runs jobs in pods, where "
    "Muster needs machines that it can log in to. Use a fleet with `backends: [crusoe]`, or list nodes that take SSH "
    "logins with `source: hosts`."
)


@dataclass(frozen=True)
class Fleet:
    nodes: int = 0  # how many to create immediately
    types: list[str] = field(default_factory=list)
    locations: list[str] = field(default_factory=list)
    hardware: Hardware = field(default_factory=Hardware)
    ignored: list[str] = field(default_factory=list)


def read_fleet(path: Path) -> Fleet:
    try:
        return _fleet(read_dstack_file(path, "fleet"))
    except MusterError as error:
        raise MusterError(f"provision_fleet {path}: {error}") from None


def _fleet(keys: dict[str, Any]) -> Fleet:
    if "ssh_config" in keys:
        raise MusterError(
            "The hosts of an SSH fleet are already there. List them with `source: hosts` or `source: dstack`."
        )
    _check_is_for_crusoe(keys)
    if "max_price" in keys:
        raise MusterError(
            "Crusoe's API gives no prices, so `max_price` cannot be enforced. Check the price, and remove it."
        )
    if keys.get("spot_policy", "auto") not in ("auto", "on-demand"):
        raise MusterError("Muster makes on-demand VMs only. Remove `spot_policy`.")
    check_keys(keys, SUPPORTED_KEYS | IGNORED_KEYS)
    hardware, resources = read_resources(keys.get("resources"))
    if refused := sorted(REFUSED_RESOURCES.intersection(resources)):
        raise MusterError(f"Muster cannot honour {listed(f'`{key}`' for key in refused)}. Name the GPU instead.")
    return Fleet(
        nodes=_node_count(keys.get("nodes", 0)),
        types=names(keys.get("instance_types")),
        locations=names(keys.get("regions")),
        hardware=hardware,
        ignored=sorted((IGNORED_KEYS | IGNORED_RESOURCES) & {*keys, *resources}),
    )


def _check_is_for_crusoe(keys: dict[str, Any]) -> None:
    """Without `backends`, dstack uses the clouds that its server has, and only the rest of the file hints at them."""
    backends = [name.lower() for name in names(keys.get("backends"))]
    if "crusoe" in backends:
        return
    if "kubernetes" in backends:
        raise MusterError(KUBERNETES)
    if backends:
        raise MusterError(f"Muster makes fleets on Crusoe alone, not on {listed(backends)}. {MAKE_WITH_DSTACK}")
    signs = [f"`{key}`" for key in ("reservation", "availability_zones") if key in keys]
    for key, form in CRUSOE_FORMS.items():
        if (values := names(keys.get(key))) and not any(re.fullmatch(form, value.lower()) for value in values):
            signs.append(f"`{key}: [{', '.join(values)}]`")
    if OTHER_CLOUDS.intersection(re.findall("[a-z0-9]+", str(keys.get("name")).lower())):
        signs.append(f"the name {keys['name']}")
    if signs:
        raise MusterError(
            f"This fleet seems to be for another cloud, since it has {listed(signs)}, and Muster makes fleets on "
            f"Crusoe alone. {MAKE_WITH_DSTACK} If it is meant for Crusoe, add `backends: [crusoe]`."
        )


def _node_count(nodes: Any) -> int:
    if isinstance(nodes, dict):
        nodes = mapping(nodes, "`nodes`")
        check_keys(nodes, {"min", "target", "max"}, "nodes.")
        allowed = read_range({"min": nodes.get("min", 0), "max": nodes.get("max")}, "nodes")
        count = read_range(nodes.get("target", allowed.minimum), "nodes").minimum
        if not allowed.contains(count):
            raise MusterError(f"`nodes` is {nodes!r}, but its target must be from its min to its max.")
    else:
        count = read_range(nodes, "nodes").minimum
    if count % 1:
        raise MusterError(f"`nodes` is {nodes!r}, but it must be a whole number.")
    return int(count)
