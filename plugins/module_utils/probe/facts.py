"""Types of the probe's facts. None means that a value could not be read."""

from __future__ import annotations

from typing import Literal, TypedDict

UNLIMITED = -1

GpuDirect = Literal["peer_memory", "dma_buf", "off"]


class Interface(TypedDict):
    name: str
    link_type: int  # 1 for Ethernet, 32 for IPoIB, 772 for loopback
    driver_kind: str | None  # of a virtual interface, such as "bridge", "veth" or "tun"
    up: bool
    mtu: int | None
    speed_mbps: int | None
    default_route: bool
    addresses: list[str]  # each with its prefix length


class Port(TypedDict):
    device: str
    number: int
    state: str | None  # "ACTIVE", "INIT", "DOWN", ...
    physical_state: str | None  # "LinkUp", "Polling", "Disabled", ...
    link_layer: str | None  # "InfiniBand", "Ethernet", or "Unknown" for EFA
    rate_gbps: float | None
    has_address: bool | None  # only for RoCE: whether it has a GID that routers pass


class Adapter(TypedDict):
    name: str
    model: str | None
    firmware: str | None
    driver: str | None  # such as "mlx5_core", "bnxt_en" or "efa"
    pci: str | None
    gpu_switch: str | None  # the PCIe switch that it shares with a GPU, by the address of its root port
    node_local: Literal["nvswitch", "accelerated_networking"] | None  # its purpose, if it has no RDMA to other nodes
    interfaces: list[str]
    upper_interfaces: list[str]  # the bonds, VLANs and bridges over them
    device_file: str | None
    device_file_usable: bool | None
    ports: list[Port]


class Rdma(TypedDict):
    devices: list[Adapter]
    verbs_error: str | None  # why libibverbs does not load; tried only where there are devices
    verbs_devices: list[str] | None  # those that libibverbs lists
    vendor_stack: bool  # MLNX_OFED or DOCA is installed


class GpuProcess(TypedDict):
    pid: int | None
    name: str
    used_mib: int | None


class Gpu(TypedDict):
    index: int
    uuid: str
    name: str
    driver: str
    pci: str | None  # such as "0000:9b:00.0"
    compute_cap: str | None  # such as "9.0", or AMD's "gfx942"
    partition: str | None  # such as "MIG" or "CPX/NPS4"; None for a whole GPU
    memory_mib: int | None
    memory_used_mib: int | None
    processes: list[GpuProcess] | None


class Gpus(TypedDict):
    vendor: Literal["nvidia", "amd"] | None
    devices: list[Gpu]
    error: str | None  # why the driver cannot be used, such as nvidia-smi's output
    without_driver: int  # GPUs on the PCI bus of a node that has no driver for them
    gpudirect: GpuDirect | None  # how NVIDIA's driver lets adapters read GPU memory


class ResourceLimits(TypedDict):
    """Resource limits. These are the hard limits, since a job raises its soft limits to them."""

    memlock_bytes: int
    memlock_exempt: bool  # CAP_IPC_LOCK lifts the limit
    open_files: int
    shared_memory_bytes: int | None


class Setting(TypedDict):
    value: str
    source: str  # such as "/etc/nccl.conf"
    inherited: bool  # a job has it without Muster exporting it


class Site(TypedDict):
    """The node's own settings for NCCL."""

    settings: dict[str, Setting]
    library_folders: list[str]  # of its network plugins, where a job's LD_LIBRARY_PATH would lack them
    efa_plugin: str | None  # the file of aws-ofi-nccl; searched for only on nodes with EFA
    warning: str | None


class Facts(TypedDict):
    hostname: str
    network_stack: str | None  # equal for hosts that share a machine and a network namespace
    login_address: str | None  # the node's own end of the SSH connection
    interfaces: list[Interface]
    rdma: Rdma
    gpus: Gpus
    limits: ResourceLimits
    site: Site
