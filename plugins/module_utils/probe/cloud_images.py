"""Find the NCCL settings and plugins that the images of AWS, Azure, Crusoe and Google bring but do not switch on."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from . import kernel
from .facts import Adapter, Gpu
from .programs import Program
from .shell import TIMEOUT, library_path, variables_after

ROOT = Path("/")

AWS_PLUGIN_FOLDERS = ("opt/amazon/ofi-nccl/lib*", "opt/amazon/ofi-nccl/lib/*", "opt/aws-ofi-nccl/**/lib")
AWS_PLUGIN_NAMES = ("libnccl-net.so", "libnccl-net-ofi.so")  # NCCL loads only the first unasked
AZURE_TOPOLOGIES = {"A100": "ndv4-topo.xml", "H100": "ndv5-topo.xml", "H200": "ndv5-topo.xml"}
CRUSOE_TOPOLOGIES = "etc/crusoe/nccl_topo"
# As in all of Crusoe's own examples.
CRUSOE_TUNING = {"NCCL_IB_MERGE_VFS": "0", "NCCL_SOCKET_NTHREADS": "4", "NCCL_NSOCKS_PERTHREAD": "8"}
TCPXO_DAEMON = "fastrak_gpumem_manager"


class CloudImage(NamedTuple):
    source: str = ""
    variables: Mapping[str, str] = {}
    folders: Sequence[Path] = ()  # for the library path
    efa_plugin: str | None = None
    warning: str | None = None


def discover(gpus: list[Gpu], adapters: list[Adapter], site: Mapping[str, str], folders: list[Path]) -> CloudImage:
    """`site` has the node's own settings, and `folders` the network libraries of its login profile."""
    if not gpus:
        return CloudImage()
    if any(adapter["driver"] == "efa" for adapter in adapters):
        return _aws(site, folders)
    # Machine types without a fabric boot the same images, whose files describe adapters that they lack.
    layers = [port["link_layer"] for adapter in adapters if not adapter["node_local"] for port in adapter["ports"]]
    if len(layers) > 1:
        if (ROOT / CRUSOE_TOPOLOGIES).is_dir():
            return _crusoe(gpus[0], "InfiniBand" in layers, site)
        if (script := ROOT / "usr/local/gib/scripts/set_nccl_env.sh").is_file():
            return _google(script, ROOT / "usr/local/gib/lib64")
        if len(gpus) == layers.count("InfiniBand") == 8:
            return _azure(gpus[0])
    return _tcpxo()


def _aws(site: Mapping[str, str], login_folders: list[Path]) -> CloudImage:
    asked = site.get("NCCL_NET_PLUGIN", "").partition(",")[0]
    if os.path.isabs(asked) and os.path.isfile(asked):
        return CloudImage(efa_plugin=asked)
    usual = [folder for pattern in AWS_PLUGIN_FOLDERS for folder in sorted(ROOT.glob(pattern))]
    cache = Program(["/sbin/ldconfig", "-p"], TIMEOUT).result()[1]
    cached = [Path(path) for path in re.findall(r"=> (.+)/libnccl-net(?:-ofi)?\.so$", cache, re.MULTILINE)]
    for folder in [*library_path(os.environ), *login_folders, *usual, *cached]:
        for name in AWS_PLUGIN_NAMES:
            if (folder / name).exists():
                variables = {} if name == AWS_PLUGIN_NAMES[0] else {"NCCL_NET_PLUGIN": "ofi"}
                needed = [] if folder in cached else [folder, *sorted(ROOT.glob("opt/amazon/efa/lib*"))]
                return CloudImage("AWS's image", variables, needed, str(folder / name))
    return CloudImage()


def _azure(gpu: Gpu) -> CloudImage:
    """Azure's VMs hide the PCI tree. Its newer images name the topology file in /etc/nccl.conf themselves."""
    for model, name in AZURE_TOPOLOGIES.items():
        if model in gpu["name"] and (file := ROOT / "opt/microsoft" / name).is_file():
            return CloudImage("Azure's image", {"NCCL_TOPO_FILE": str(file), "NCCL_IB_PCI_RELAXED_ORDERING": "1"})
    return CloudImage()


def _crusoe(gpu: Gpu, has_infiniband: bool, site: Mapping[str, str]) -> CloudImage:
    files = sorted((ROOT / CRUSOE_TOPOLOGIES).glob("*-cloud-hypervisor.xml"))
    matches = [path for path in files if _describes(path.name, gpu)]
    if len(matches) > 1:
        matches = [path for path in matches if ("-ib-" if has_infiniband else "-roce-") in path.name]
    if len(matches) == 1:
        return CloudImage("Crusoe's image", {**CRUSOE_TUNING, "NCCL_TOPO_FILE": str(matches[0])})
    warning = (
        f"No one file in /{CRUSOE_TOPOLOGIES} fits {gpu['name']}, and NCCL may be slow without it. "
        "Set NCCL_TOPO_FILE in launch_env."
    )
    return CloudImage("Crusoe's image", CRUSOE_TUNING, warning=None if "NCCL_TOPO_FILE" in site else warning)


def _describes(file: str, gpu: Gpu) -> bool:
    """Return whether a topology file fits the GPU, from a name such as a100-80gb-sxm-ib-cloud-hypervisor.xml."""
    words = re.findall(r"[a-z0-9]+", gpu["name"].lower())
    size, memory_mib = re.search(r"-([0-9]+)gb-", file), gpu["memory_mib"]
    # The name has the advertised size. The driver reports up to a tenth less.
    same_size = not (size and memory_mib) or abs(memory_mib / 1024 / int(size[1]) - 1) < 0.12
    return file.partition("-")[0] in words and same_size and not ("pcie" in words and "-sxm-" in file)


def _tcpxo() -> CloudImage:
    """A3 Mega has no RDMA devices. Its plugin fails without Google's daemon, where plain TCP would work."""
    folder = ROOT / "var/lib/tcpxo/lib64"
    if not (script := folder / "nccl-env-profile.sh").is_file():
        return CloudImage()
    commands = (kernel.text(ROOT / "proc" / pid / "cmdline") for pid in kernel.names(ROOT / "proc") if pid.isdecimal())
    if not any(TCPXO_DAEMON in command for command in commands if command):
        warning = (
            f"Google's receive data path manager ({TCPXO_DAEMON}) is not running, so {script} is not used, and NCCL "
            "uses plain TCP between nodes. Start its container."
        )
        return CloudImage(warning=warning)
    image = _google(script, folder)
    if (aperture := ROOT / "dev/aperture_devices").is_dir():
        return image._replace(variables={"NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY": str(aperture), **image.variables})
    return image


def _google(script: Path, folder: Path) -> CloudImage:
    variables = variables_after(f"NCCL_LIB_DIR={shlex.quote(str(folder))}; source {shlex.quote(str(script))}")
    return CloudImage(str(script), variables, [folder])
