"""Filter that detects the network transport that NCCL used from a job's logs."""

from collections.abc import Callable, Mapping
from typing import Any

from ..module_utils.diagnosis import transport
from ..plugin_utils.ansible_ext.filter_input import lines_of

DOCUMENTATION = """
name: nccl_transport
short_description: Tell from a log whether NCCL used InfiniBand, RoCE or sockets
description:
  - Reads the lines that NCCL and its network plugins print with C(NCCL_DEBUG=INFO). Only NCCL's own statement of its
    choice counts, so a loaded plugin or an IPoIB interface proves nothing.
  - Of several nodes, one on sockets makes the job C(socket). Otherwise one without proof makes it C(unknown).
author: The Muster maintainers
options:
  _input:
    description: A log as text or a list of lines, a list of every node's text, or a mapping of node names to logs.
    type: raw
    required: true
"""

EXAMPLES = """
- name: Check that the job used RDMA
  ansible.builtin.assert:
    that: (lookup('file', 'train.log') | muster.cluster.nccl_transport).transport in ['ib', 'roce']
"""

RETURN = """
_value:
  description: The transport. For several nodes, the details are those of the first node that decides it.
  type: dict
  contains:
    transport:
      description: C(ib), C(roce), C(socket), C(other) for plugins such as Libfabric and UCX, or C(unknown).
      type: str
    evidence:
      description: The line that proves it.
      type: str
    reason:
      description: For C(socket), why, and what to do. Otherwise null.
      type: str
    network:
      description: NCCL's own name for the network, such as C(IBext_v8).
      type: str
    devices:
      description: The RDMA devices that NCCL found.
      type: list
      elements: str
    gpudirect:
      description: Whether a connection used GPUDirect RDMA, or null when none between nodes is logged.
      type: bool
    version:
      description: NCCL's version.
      type: str
    node_count:
      description: The nodes in the largest communicator, where the release prints it.
      type: int
    node:
      description: For a mapping, the node that the details come from.
      type: str
    nodes:
      description: For a mapping, each node's transport.
      type: dict
"""


def nccl_transport(logs: object) -> dict[str, Any]:
    if isinstance(logs, Mapping):
        return _of_nodes(logs)
    texts = lines_of(logs, "nccl_transport")
    if not any("\n" in text.strip() for text in texts):  # the lines of one log
        return dict(transport.nccl_transport(texts))
    return {key: value for key, value in _of_nodes(dict(enumerate(texts))).items() if key not in ("node", "nodes")}


def _of_nodes(logs: Mapping[Any, object]) -> dict[str, Any]:
    found = {node: transport.nccl_transport(lines_of(log, "nccl_transport")) for node, log in logs.items()}
    kinds = {node: one["transport"] for node, one in found.items()}
    kind = transport.combine(kinds.values())
    node = next((node for node in kinds if kinds[node] == kind), next(iter(kinds), None))
    return {**found.get(node, transport.nccl_transport([])), "transport": kind, "node": node, "nodes": kinds}


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"nccl_transport": nccl_transport}
