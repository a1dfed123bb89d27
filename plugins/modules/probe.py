#!/usr/bin/python
"""Ansible module that gathers facts about a node's network interfaces, RDMA devices, GPUs and limits."""

from __future__ import annotations

DOCUMENTATION = """
module: probe
short_description: Read a node's interfaces, RDMA devices, GPUs and limits
description:
  - Returns facts and runs no checks. It needs no root and changes nothing, so it is safe beside a running job.
  - A value that could not be read is null.
options:
  timeout:
    description: Seconds to wait for each program. An C(nvidia-smi) that hangs is reported in RV(facts.gpus).
    type: float
    default: 20
  deep:
    description: Also return RV(deep), the further facts that C(health.yml) checks.
    type: bool
    default: false
  sweep:
    description: With O(deep), list the whole fabric's adapters and cables with C(ibnetdiscover).
    type: bool
    default: false
  neighbours:
    description: Addresses of other nodes to try, with a TCP connection to port 9 and then 22.
    type: list
    elements: str
    default: []
  address:
    description: The node's own address from which to try O(neighbours).
    type: str
  home:
    description: The value of C(muster_home), for its free space and its live runs. By default, the login directory.
    type: str
  scratch:
    description: The value of C(muster_scratch), for its free space.
    type: str
  node:
    description: The node's name in the inventory, under which its runs are kept.
    type: str
author: The Muster maintainers (!UNKNOWN)
"""

EXAMPLES = """
# Ad hoc: ansible cluster -i inventories/cloud -m muster.cluster.probe -a deep=true
- name: Probe the node's hardware
  muster.cluster.probe:
  register: node
"""

RETURN = """
facts:
  description: The basic facts.
  returned: success
  type: dict
  contains:
    hostname:
      description: The host name that the node reports.
      type: str
    network_stack:
      description: Equal on hosts that share one kernel and network namespace.
      type: str
    login_address:
      description: The node's end of the SSH connection.
      type: str
    interfaces:
      description: Each network interface, with its link type, state, speed and addresses.
      type: list
      elements: dict
    rdma:
      description: The RDMA devices with their ports, and whether the verbs library loads.
      type: dict
    gpus:
      description: The GPUs with the processes that hold them, or what C(nvidia-smi) said when it failed.
      type: dict
    limits:
      description: The hard limits on locked memory and open files, and the size of C(/dev/shm). -1 means unlimited.
      type: dict
deep:
  description: >-
    Error counters, partition keys, the RDMA software, each GPU's ECC, link and clock state, Xids, free disk space,
    the node's time, and what O(sweep) found.
  returned: with O(deep)
  type: dict
neighbours:
  description: For each address, why it did not answer, or null if it did.
  returned: with O(neighbours)
  type: list
  elements: str
"""

import time
from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.common.module_main import answer
from ..module_utils.probe.deep.gather import deepen
from ..module_utils.probe.deep.neighbours import attempts
from ..module_utils.probe.gather import PROGRAM_TIMEOUT, probe

OPTIONS = {
    "timeout": {"type": "float", "default": PROGRAM_TIMEOUT},
    "deep": {"type": "bool", "default": False},
    "sweep": {"type": "bool", "default": False},
    "neighbours": {"type": "list", "elements": "str", "default": []},
    **{name: {"type": "str"} for name in ("address", "home", "scratch", "node")},
}


def read(params: dict[str, Any]) -> dict[str, Any]:
    began = time.time()
    facts = probe(params["timeout"])
    result: dict[str, Any] = {"changed": False, "facts": facts}
    if params["neighbours"]:
        result["neighbours"] = attempts(params["neighbours"], params["address"])
    if params["deep"]:
        result["deep"] = deepen(facts, began, params)
    return result


def main() -> None:
    answer(AnsibleModule(OPTIONS, supports_check_mode=True), read)


if __name__ == "__main__":
    main()
