"""Stand-ins for GPUs and RDMA adapters: facts for unit tests, and files and programs for lab hosts."""

import itertools
import shlex

STATES = {"ACTIVE": (4, "5: LinkUp"), "INIT": (2, "5: LinkUp"), "DOWN": (1, "2: Polling")}

_machines = itertools.count()


def interface(name, *addresses, **changes):
    usual = {"link_type": 1, "driver_kind": None, "up": True, "mtu": 1500, "speed_mbps": None, "default_route": False}
    return {"name": name, "addresses": list(addresses), **usual, **changes}


def adapter(name, state="ACTIVE", rate=400, layer="InfiniBand", has_address=None, **changes):
    physical = STATES[state][1][3:] if state else None
    port = {"device": name, "number": 1, "state": state, "physical_state": physical, "link_layer": layer}
    port |= {"rate_gbps": rate, "has_address": has_address}
    usual = dict.fromkeys(("model", "firmware", "driver", "pci", "gpu_switch", "node_local"))
    usual |= {"interfaces": [], "upper_interfaces": [], "device_file": "/dev/infiniband/uverbs0"}
    return {"name": name, **usual, "device_file_usable": True, "ports": [port], **changes}


def rails(count=8, **odd):
    """Healthy adapters from mlx5_0 on. `odd` holds other arguments of `adapter`, by name."""
    return [adapter(f"mlx5_{index}", **odd.get(f"mlx5_{index}", {})) for index in range(count)]


def facts(*interfaces, adapters=(), gpus=0):
    """A healthy node, on a machine of its own."""
    gpu = {"name": "NVIDIA H100 80GB HBM3", "driver": "590.48.01", "memory_mib": 81559, "memory_used_mib": 0}
    gpu |= {"pci": None, "compute_cap": "9.0", "partition": None}
    devices = [{"index": index, "uuid": f"GPU-{index}", "processes": [], **gpu} for index in range(gpus)]
    return {
        "hostname": "node",
        "network_stack": f"machine-{next(_machines)}",
        "login_address": None,
        "interfaces": [interface("lo", "127.0.0.1/8", "::1/128", link_type=772), *interfaces],
        "rdma": {"devices": list(adapters), "verbs_error": None, "verbs_devices": None, "vendor_stack": False},
        "gpus": {
            "vendor": "nvidia" if gpus else None,
            "devices": devices,
            "error": None,
            "without_driver": 0,
            "gpudirect": "dma_buf" if gpus else None,
        },
        "site": {"settings": {}, "library_folders": [], "efa_plugin": None, "warning": None},
        "limits": {"memlock_bytes": -1, "memlock_exempt": False, "open_files": 1 << 20, "shared_memory_bytes": 1 << 36},
    }


def write_sysfs(root, adapters):
    """Write or rewrite a tree to mount at /sys/class/infiniband."""
    for port in (port for device in adapters for port in device["ports"]):
        folder = root / port["device"] / "ports" / str(port["number"])
        folder.mkdir(parents=True, exist_ok=True)
        number, physical = STATES[port["state"]]
        (folder / "state").write_text(f"{number}: {port['state']}\n")
        (folder / "phys_state").write_text(f"{physical}\n")
        (folder / "rate").write_text(f"{port['rate_gbps']:g} Gb/sec (4X NDR)\n")
        (folder / "link_layer").write_text(f"{port['link_layer']}\n")
    return root


def write_counters(device, **counters):
    """Set counters of an adapter's first port, in a tree of `write_sysfs`."""
    folder = device / "ports/1/counters"
    folder.mkdir(parents=True, exist_ok=True)
    for name, count in counters.items():
        (folder / "draft").write_text(f"{count}\n")
        (folder / "draft").replace(folder / name)


def nvidia_smi(gpus=8, busy=(), pid=4242):
    """The text of a program that answers the probe's queries. `busy` holds the indices of GPUs with a process."""
    each = {
        "--query-gpu=index,*": "{0}, GPU-{0}, NVIDIA H100 80GB HBM3, 590.48.01, 81559, 0",
        "--query-gpu=uuid,pci*": "GPU-{0}, 00000000:{0:02X}:00.0, Enabled, 0, 0, [N/A], 16, 41",
        "--query-gpu=uuid,clocks*": "GPU-{0}, 0x0000000000000001",
        "--query-gpu=uuid,utilization*": "GPU-{0}, 97, 61440, 612.40, 64, 1980, 1980, 0x0000000000000004",
        "--query-gpu=uuid,fabric*": "GPU-{0}, Completed, Success",
        "--query-remapped-rows=*": "GPU-{0}, No, No",
        "nvlink": "GPU {0}: NVIDIA H100 80GB HBM3 (UUID: GPU-{0})\n\t Link 0: 26.562 GB/s",
    }
    answers = {query: "".join(f"{row.format(index)}\n" for index in range(gpus)) for query, row in each.items()}
    answers["--query-compute-apps=*"] = "".join(f"GPU-{index}, {pid}, python\n" for index in busy)
    cases = "".join(f"{query}) printf %s {shlex.quote(text)} ;;\n" for query, text in answers.items())
    return f'#!/bin/sh\ncase "$1" in\n{cases}esac\n'
