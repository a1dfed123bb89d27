"""Run the quick probe."""

from __future__ import annotations

import os

from . import network
from .facts import Facts
from .gpus import gpus
from .limits import limits
from .rdma import rdma
from .site import site

# Without persistence mode, nvidia-smi takes several seconds to initialise eight GPUs.
PROGRAM_TIMEOUT = 20


def probe(timeout: float = PROGRAM_TIMEOUT) -> Facts:
    gpu_facts = gpus(timeout)
    rdma_facts = rdma(gpu_facts["devices"])
    return {
        "hostname": os.uname().nodename,
        "network_stack": network.network_stack(),
        "login_address": network.login_address(),
        "interfaces": network.interfaces(),
        "rdma": rdma_facts,
        "gpus": gpu_facts,
        "limits": limits(),
        "site": site(gpu_facts["devices"], rdma_facts["devices"]),
    }
