"""Run the quick probe."""

from __future__ import annotations

import os

from . import network
from .facts import Facts
from .gpus import gpus
from .limits import limits
from .rdma import rdma

# Without persistence mode, nvidia-smi takes several seconds to initialise eight GPUs.
PROGRAM_TIMEOUT = 20


def probe(timeout: float = PROGRAM_TIMEOUT) -> Facts:
    return {
        "hostname": os.uname().nodename,
        "network_stack": network.network_stack(),
        "login_address": network.login_address(),
        "interfaces": network.interfaces(),
        "rdma": rdma(),
        "gpus": gpus(timeout),
        "limits": limits(),
    }
