"""Types of the probe's facts. None means that a value could not be read."""

from __future__ import annotations

from typing import TypedDict

UNLIMITED = -1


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
    link_layer: str | None  # "InfiniBand" or "Ethernet"
    rate_gbps: float | None


class Adapter(TypedDict):
    name: str
    model: str | None
    firmware: str | None
    interfaces: list[str]
    device_file: str | None
    device_file_usable: bool | None
    ports: list[Port]


class Rdma(TypedDict):
    devices: list[Adapter]
    verbs_error: str | None  # why libibverbs does not load; tried only where there are devices
    vendor_stack: bool  # MLNX_OFED or DOCA is installed


class GpuProcess(TypedDict):
    pid: int | None
    name: str


class Gpu(TypedDict):
    index: int
    uuid: str
    name: str
    driver: str
    memory_mib: int | None
    memory_used_mib: int | None
    processes: list[GpuProcess] | None


class Gpus(TypedDict):
    devices: list[Gpu]
    error: str | None  # nvidia-smi's output, if it failed
    without_driver: int  # NVIDIA GPUs on the PCI bus of a node that has no nvidia-smi


class ResourceLimits(TypedDict):
    """Resource limits. These are the hard limits, since a job raises its soft limits to them."""

    memlock_bytes: int
    memlock_exempt: bool  # CAP_IPC_LOCK lifts the limit
    open_files: int
    shared_memory_bytes: int | None


class Facts(TypedDict):
    hostname: str
    network_stack: str | None  # equal for hosts that share a machine and a network namespace
    login_address: str | None  # the node's own end of the SSH connection
    interfaces: list[Interface]
    rdma: Rdma
    gpus: Gpus
    limits: ResourceLimits
