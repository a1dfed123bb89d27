"""Types of the deep probe's facts. None means that a value could not be read."""

from __future__ import annotations

from typing import TypedDict


class PortDetail(TypedDict):
    guid: str | None  # 16 hexadecimal digits
    partition_keys: list[int | None]  # the start of the port's table, without the empty entries at its end
    counters: dict[str, int]  # only those that could be read
    board: str | None
    pcie_width: int | None


class Software(TypedDict):
    stack: str | None  # such as "MLNX_OFED_LINUX-5.5-1.0.3.2" or "rdma-core 44.0"
    missing_tools: list[str]


class Cable(TypedDict):
    """A link that ibnetdiscover found, seen from one end."""

    rate: str  # such as "4x HDR"
    near: str  # such as "leaf1 port 7"
    far: str


class Sweep(TypedDict):
    """The result of running ibnetdiscover on one InfiniBand subnet."""

    adapters: dict[str, Cable]  # by port GUID
    trunks: list[Cable]  # between switches, each once


class Vitals(TypedDict):
    """The health readings of one GPU. None may also mean that it lacks the feature."""

    index: int
    slot: str | None  # as the kernel log spells it: "0000:9b:00"
    ecc_enabled: bool | None
    ecc_corrected: int | None  # since the driver was loaded
    ecc_uncorrected: int | None
    retirement_pending: bool | None
    remap_pending: bool | None
    remap_failed: bool | None
    pcie_width: int | None
    temperature: int | None
    slowdown_reasons: int | None  # NVML's bit mask
    fabric_state: str | None
    fabric_status: str | None
    nvlinks_up: int | None
    xgmi_peers: int | None  # the other AMD GPUs that it has a link to
    recovery_action: str | None  # what NVIDIA's driver asks for, such as "None", "Reset" or "Reboot"


class Xid(TypedDict):
    """The kernel log's entries for one Xid code on one device."""

    code: int
    switch: bool  # an NVSwitch SXid, which has its own codes
    slot: str
    count: int
    age: float | None  # of the latest, in seconds
    line: str  # the latest


class KernelEvent(TypedDict):
    """The kernel log's entries of one kind for one device, other than Xids."""

    kind: str  # a key of `kernel_events.PATTERNS`
    slot: str | None
    count: int
    age: float | None  # of the latest, in seconds
    line: str  # the latest
    recovered: bool  # the driver has since logged a successful reset


class GpuDetail(TypedDict):
    """On AMD's GPUs only `vitals` has values."""

    vitals: list[Vitals]
    errors: dict[str, str]  # why a query failed, by its name in `nvidia.QUERIES`, or "xids"
    xids: list[Xid]
    module_version: str | None
    open_module: bool
    cuda_library_version: str | None
    peer_memory_module: bool
    switches: int
    fabric_manager: str | None  # the service's systemd state; queried only on nodes with NVSwitches


class Disk(TypedDict):
    path: str
    free_bytes: int
    writable: bool  # false if it is mounted read-only or has no inode left


class Deep(TypedDict):
    clock: list[float]  # the node's time when the probe began and ended
    boot_id: str | None
    kernel: str
    disks: list[Disk]
    ports: dict[str, PortDetail]  # by "device:number"
    software: Software | None  # only where there are RDMA devices
    sweeps: list[Sweep]
    gpus: GpuDetail | None  # None if no GPU was detected
    kernel_events: list[KernelEvent]
    kernel_log_error: str | None  # why the log cannot be read; it is tried only where there are GPUs or adapters
    numa_balancing: bool | None
    jobs: dict[str, str]  # the live run or Slurm job that owns a GPU process, by process id
