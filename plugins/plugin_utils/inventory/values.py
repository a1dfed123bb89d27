"""Compute each host's rank, fabric address, GPU count and RDMA devices for the inventory."""

import contextlib
from typing import Any

from ansible.errors import AnsibleError
from ansible.template import Templar

from ...module_utils.common.errors import MusterError
from ...module_utils.probe.facts import Facts
from ...module_utils.topology.overrides import read_overrides, set_by_user
from ...module_utils.topology.placement import place_nodes, rank_keys


def compute_host_variables(
    hosts: dict[str, Templar], facts: dict[str, Facts]
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Return the variables for each host of the cluster, and warnings.

    Errors become warnings: a launch raises the same errors later, and `status` and `stop` must keep working.
    """
    warnings = []
    given = {host: _given(templar) for host, templar in hosts.items()}
    overrides = {}
    for host in hosts:
        try:
            overrides[host] = read_overrides(host, given[host])
        except MusterError as error:
            warnings.append(str(error))
            given[host], overrides[host] = {}, read_overrides(host, {})
    del warnings[1:]  # one bad group variable would otherwise warn once per host
    values: dict[str, dict[str, Any]] = {host: {"node_rank": rank} for host, rank in rank_keys(overrides).items()}
    if not facts:
        return values, warnings
    names = ["gpu_count", "ib_devices"]
    try:
        nodes = place_nodes(facts, given)
        names += ["fabric_interface", "fabric_address", "fabric_kind"]
    except MusterError as error:
        warnings.append(str(error))
        nodes = place_nodes(facts, given, need_network=False)
    for node in nodes:
        values[node.name] |= {name: getattr(node, name) for name in names}
        values[node.name] |= {"gpu_vendor": node.gpu_vendor} if node.gpu_vendor else {}
    return values, warnings


def _given(templar: Templar) -> dict[str, Any]:
    values = {}
    for name in set_by_user(templar.available_variables):
        with contextlib.suppress(AnsibleError):  # it may need variables that only the play has
            values[name] = templar.template(templar.available_variables[name])
    return values
