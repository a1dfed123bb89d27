"""Build the settings with which a node runs its tests."""

from ...module_utils.benchmark.model import NodeConfig
from ..config.settings import ROLES
from .burn.heartbeat import heartbeat_timeout
from .nodes import BenchmarkNode
from .options import BenchmarkOptions

SCRIPT = ROLES / "benchmark" / "files" / "all_reduce.py"
BURN_SCRIPT = SCRIPT.with_name("burn.py")


def node_config(node: BenchmarkNode, options: BenchmarkOptions, node_count: int) -> NodeConfig:
    # A job gets the same network settings, so it will see the same bandwidth.
    env = node.placement.network_environment | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return {
        "python": node.facts["python"],
        "script": SCRIPT.read_text(),
        "backend": "nccl" if node.gpu_count else "gloo",
        "build": node.build,
        "gpus": node.gpu_count,
        "gpu_vendor": node.facts["probe"]["gpus"]["vendor"],
        "gpu_addresses": [gpu["pci"] for gpu in node.facts["probe"]["gpus"]["devices"]],
        "env": env | options.env,
        "library_folders": node.facts["probe"]["site"]["library_folders"],
        "bw_args": options.bw_args,
        "lat_args": options.lat_args,
        "timeout": options.timeout,
        "burn": {
            "script": BURN_SCRIPT.read_text() if "burn" in options.tests else "",
            "seconds": options.burn_seconds,
            "heartbeat_timeout": heartbeat_timeout(node_count),
        },
    }
