"""The probe as a module."""

from __future__ import annotations

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.entry import answer
from ..module_utils.probe.gather import PROGRAM_TIMEOUT, probe

DOCUMENTATION = """
module: probe
short_description: Read a node's interfaces, RDMA devices, GPUs and limits
description:
  - Returns plain facts and judges nothing. It needs no root and changes nothing, so it is safe beside a running job.
  - A value that could not be read is null.
options:
  timeout:
    description: Seconds to wait for C(nvidia-smi). One that hangs is reported in RV(facts.gpus).
    type: float
    default: 20
author: The Muster maintainers
"""

EXAMPLES = """
# Ad hoc: ansible cluster -i inventories/cloud -m muster.cluster.probe
- name: The node's hardware is known
  muster.cluster.probe:
  register: node
"""

RETURN = """
facts:
  description: What was read.
  returned: success
  type: dict
  contains:
    hostname:
      description: The node's own name for itself.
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
"""


def main() -> None:
    module = AnsibleModule({"timeout": {"type": "float", "default": PROGRAM_TIMEOUT}}, supports_check_mode=True)
    answer(module, lambda params: {"changed": False, "facts": probe(params["timeout"])})


if __name__ == "__main__":
    main()
