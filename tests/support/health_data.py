"""Health data of healthy nodes, into which tests inject faults."""

from dataclasses import replace

from ansible_collections.muster.cluster.plugins.module_utils.preflight.node_data import NodeHealthData
from ansible_collections.muster.cluster.plugins.module_utils.probe.deep.ports import COUNTERS
from ansible_collections.muster.cluster.plugins.plugin_utils.checks import health
from ansible_collections.muster.cluster.plugins.plugin_utils.checks.options import read_health_options
from ansible_collections.muster.cluster.plugins.plugin_utils.checks.reach import neighbours_of
from ansible_collections.muster.cluster.plugins.plugin_utils.config.settings import read_settings

from . import hardware

NOW = 1_800_000_000.0


def options(**variables):
    return read_health_options(read_settings(("health",), variables, lambda value: value))


def vitals(index):
    return {
        "index": index,
        "slot": f"0000:{0x18 + index:02x}:00",
        "ecc_enabled": True,
        "ecc_corrected": 3,
        "ecc_uncorrected": 0,
        "retirement_pending": None,
        "remap_pending": False,
        "remap_failed": False,
        "pcie_width": 16,
        "temperature": 41,
        "slowdown_reasons": 0x1,
        "fabric_state": "Completed",
        "fabric_status": "Success",
        "nvlinks_up": 18,
        "xgmi_peers": None,
        "recovery_action": "None",
    }


def cluster(count=4, gpus=8, rails=8, **variables):
    """Return health data by node name, from node-0 on. The first and the last node have swept the fabric."""
    names, health_options = [f"node-{number}" for number in range(count)], options(**variables)
    nodes = {name: _node_data(number, gpus, rails, health_options) for number, name in enumerate(names)}
    links = {
        port["guid"]: {"rate": "4x NDR", "near": f"{name} port 1", "far": f"leaf-{rail} port {number + 1}"}
        for number, name in enumerate(names)
        for rail, port in enumerate(nodes[name].deep["ports"].values())
    }
    for number, name in enumerate(names):
        nodes[name].neighbours.update(dict.fromkeys(neighbours_of(number, names)))
    for name in {names[0], names[-1]} if rails else ():
        trunks = [{"rate": "4x NDR", "near": f"leaf-{rail} port 64", "far": f"spine port {rail}"} for rail in range(8)]
        nodes[name].deep["sweeps"].append({"adapters": dict(links), "trunks": trunks})
    return nodes


def history(nodes, ago=3600):
    """What a report on the nodes as they are now would have kept, had it been made earlier."""
    earlier = {name: replace(node, call_times=(NOW - ago - 1, NOW - ago)) for name, node in nodes.items()}
    records = health.history_of(health.build_cluster(earlier, {}))
    for record in records.values():
        for port in record["ports"].values():
            port["counters"] = dict(port["counters"])
    return records


def judged(nodes, earlier=None, unreachable=None):
    return health.run_health_checks(health.build_cluster(nodes, earlier or {}), unreachable or {})


def _node_data(number, gpus, rails, health_options):
    address = f"fd00::{number + 1:x}"
    adapters = [hardware.adapter(f"mlx5_{rail}", model="MT4129", firmware="28.41.1000") for rail in range(rails)]
    link = hardware.interface("ib0", f"{address}/64", link_type=32 if rails else 1, mtu=2044)
    gpu_detail = {
        "vitals": [vitals(index) for index in range(gpus)],
        "errors": {},
        "xids": [],
        "module_version": "590.48.01",
        "open_module": True,
        "cuda_library_version": "590.48.01",
        "peer_memory_module": False,
        "switches": 4,
        "fabric_manager": "active",
    }
    deep = {
        "clock": [NOW - 0.6, NOW - 0.1],
        "boot_id": f"boot-{number}",
        "kernel": "6.8.0-52-generic",
        "disks": [{"path": "/home/ubuntu/.muster", "free_bytes": 1 << 40, "writable": True}],
        "ports": {f"mlx5_{rail}:1": _port(number, rail) for rail in range(rails)},
        "software": {"stack": "OFED-internal-24.10-1.1.4", "missing_tools": []} if rails else None,
        "sweeps": [],
        "gpus": gpu_detail if gpus else None,
        "kernel_events": [],
        "kernel_log_error": None,
        "numa_balancing": False,
        "jobs": {},
    }
    return NodeHealthData(
        hardware.facts(link, adapters=adapters, gpus=gpus), deep, {}, health_options, (NOW - 1, NOW), address
    )


def _port(number, rail):
    return {
        "guid": f"{number + 1:012x}{rail:04x}",
        "partition_keys": [0x8001, 0x7FFF],
        "counters": {name.partition("/")[2]: 14 for name in COUNTERS},  # old totals
        "board": "MT_0000000838",
        "pcie_width": 16,
    }
