"""What a node is sent for a round, and the log of what it ran."""

import json
from collections.abc import Iterable

from ...module_utils.benchmark.model import NodeConfig
from ..config.settings import ROLES
from .nodes import BenchmarkNode
from .options import BenchmarkOptions
from .verdicts import CompletedTest

SCRIPT = ROLES / "benchmark" / "files" / "all_reduce.py"


def node_config(entrant: BenchmarkNode, options: BenchmarkOptions) -> NodeConfig:
    """The network settings are those that a job gets, so that the figures are those that a job will see."""
    node = entrant.node
    env = node.network_environment | entrant.survey["image_env"] | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return {
        "python": entrant.survey["python"],
        "script": SCRIPT.read_text(),
        "backend": "nccl" if node.gpu_count else "gloo",
        "build": entrant.build,
        "gpus": node.gpu_count,
        "env": env | options.env,
        "bw_args": options.bw_args,
        "lat_args": options.lat_args,
        "timeout": options.timeout,
    }


def log(node: str, played: Iterable[tuple[str, CompletedTest]]) -> str:
    parts = []
    for check, each in sorted(played, key=lambda item: (item[1].round, item[1].bout["id"])):
        account = each.accounts[node]
        others = [name for name in each.nodes if name != node]
        company = f", with {others[0] if len(others) == 1 else f'{len(others)} nodes'}" if others else ""
        parts.append(f"== Round {each.round}: {check}{company}")
        parts += filter(None, [account["unmet"], account["trouble"]])
        for run in account["runs"]:
            end = "[stopped]" if run["code"] is None else f"[exit code {run['code']}]"
            parts += [f"$ {run['command']}", run["output"].rstrip(), end] if run["command"] else [run["output"]]
        if account["transport"] and account["transport"]["network"]:
            parts.append(f"NCCL's network: {json.dumps(account['transport'])}")
    return "\n".join([*parts, ""])
