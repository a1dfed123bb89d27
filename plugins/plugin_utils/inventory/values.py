"""The host variables that the plugin works out from the facts."""

import contextlib
from typing import Any

from ansible.errors import AnsibleError
from ansible.template import Templar

from ...module_utils.common.errors import MusterError
from ...module_utils.probe.facts import Facts
from ..topology.overrides import read_overrides, set_by_user
from ..topology.placement import place_nodes, rank_keys


def work_out(hosts: dict[str, Templar], facts: dict[str, Facts]) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Values for each of the cluster's hosts, and warnings.

    Nothing here fails the source. A launch refuses for the same reasons, while `status` and `stop` must still work.
    """
    warnings = []
    given = {host: _given(templar) for host, templar in hosts.items()}
    stated = {}
    for host in hosts:
        try:
            stated[host] = read_overrides(host, given[host])
        except MusterError as refusal:
            warnings.append(str(refusal))
            given[host], stated[host] = {}, read_overrides(host, {})
    del warnings[1:]  # one bad group variable would otherwise warn once per host
    values: dict[str, dict[str, Any]] = {host: {"node_rank": rank} for host, rank in rank_keys(stated).items()}
    if not facts:
        return values, warnings
    names = ["gpu_count", "ib_devices"]
    try:
        nodes = place_nodes(facts, given)
        names += ["fabric_interface", "fabric_address", "fabric_kind"]
    except MusterError as refusal:
        warnings.append(str(refusal))
        nodes = place_nodes(facts, given, need_network=False)
    for node in nodes:
        values[node.name] |= {name: getattr(node, name) for name in names}
    return values, warnings


def _given(templar: Templar) -> dict[str, Any]:
    given = {}
    for name in set_by_user(templar.available_variables):
        with contextlib.suppress(AnsibleError):  # it may need variables that only the play has
            given[name] = templar.template(templar.available_variables[name])
    return given
