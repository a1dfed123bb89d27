"""Detect the network transport that NCCL or RCCL chose (InfiniBand, RoCE or sockets) from its INFO lines."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TypedDict

from . import stream

_NEEDLES = (
    *(b"Using network", b"Using internal Network", b"via NET/", b": Using [", b"NCCL version", b" nNodes "),
    *(b"rovider is", b"libibverbs", b"No device found", b"Unable to open device", b"ibv_", b"NCCL_IB_", b"NCCL_NET"),
    *(b"NET/OFI", b"RCCL version"),
)
_MAX_NAMES = 64

# Only these two lines prove a choice. Recent releases initialise every network that they can, sockets included, so
# "NET/Socket : Using" and "Initialized NET plugin" also appear in jobs that run on RDMA.
_CHOSEN = r"(?:^|NCCL INFO )Using (?:network (?:plugin )?|internal Network )(\w[\w .+-]{0,60})"
_CONNECTED = r"(?:Channel|Ring) \d.{0,80} via NET/(\w[\w .+-]{0,60})/\d+(?:\(\d+\))?(/GDRDMA)?"
_PORT = r"(\w[\w.+-]{0,80}):\d[\d:]{0,12}/(IB|RoCE)\b"
_VERBS = r"IB|IB-CAST|IBext(_v\d+)?|gIB(_v\d+)?"
_FABRIC = r"(AWS )?Libfabric|OFI"
_PLUGINS = r"UCX.*|FasTrak.*|GPUDirectTCPX.*|TCPX.*"

_NO_VERBS = "NCCL could not load libibverbs. Install libibverbs1 and ibverbs-providers, or rdma-core, on the node."
# Why NCCL did not use RDMA, most specific first.
_REASONS = (
    (r"NCCL_NET set (?:by environment )?to (?i:socket)", "NCCL_NET asks for sockets. Remove it from the environment."),
    (
        r"NCCL_IB_DISABLE set (?:by environment )?to [1-9]",
        "NCCL_IB_DISABLE is set. Remove it from launch_env, the script and /etc/nccl.conf.",
    ),
    (
        r"Failed to open libibverbs",
        _NO_VERBS,
    ),
    (
        r"libibverbs: Warning: Driver \w+ does not support the kernel ABI",
        "The verbs provider does not fit the adapter's kernel driver. Install the vendor's, of the same version.",
    ),
    (
        r"Unable to open device|Call to ibv_(?:open_device|get_device_list) failed",
        "NCCL could not open the RDMA devices. Check that the job may read and write /dev/infiniband.",
    ),
    (
        r"NET/OFI.*(?:initialization failed|No eligible providers|Unable to find a protocol)",
        "The Libfabric plugin did not start. Check that `fi_info -p efa` lists the devices.",
    ),
    (
        r"NET/IB ?: No device found",
        "NCCL found no active RDMA port. Run the health playbook, and check the devices in NCCL_IB_HCA. "
        "On AWS's EFA, this means that NCCL did not load the plugin aws-ofi-nccl.",
    ),
    (
        # Printed for each name tried, so it is harmless when the next one loads. The misspelling is NCCL's.
        r"Cou(?:nt|ld) not open libibverbs",
        _NO_VERBS,
    ),
)
_NO_REASON = "NCCL did not say why it chose sockets. Run the health playbook, and check NCCL_NET and NCCL_IB_DISABLE."
_TCP_PROVIDER = "Libfabric chose its TCP provider. Check FI_PROVIDER, and that `fi_info` lists the RDMA devices."


class Transport(TypedDict):
    transport: str  # ib, roce, socket, other or unknown
    evidence: str
    reason: str | None  # for socket: why, and what to do
    network: str | None  # NCCL's own name for it
    devices: list[str]
    gpudirect: bool | None  # None until a connection between nodes is logged
    version: str | None
    node_count: int | None  # in the largest communicator


class TransportReader:
    """Read one node's log incrementally. The result is `socket` only after NCCL has logged that choice."""

    def __init__(self) -> None:
        self._networks: dict[str, str] = {}  # each with the line that proves it
        self._ports: dict[str, str] = {}  # each with its link layer
        self._reason = len(_REASONS)
        self._provider = ""
        self._gpudirect: bool | None = None
        self._version: str | None = None
        self._nodes: int | None = None

    def feed(self, line: str) -> None:
        self.feed_lines([line])

    def feed_lines(self, lines: Iterable[str]) -> None:
        for block in filter(None, stream.blocks(stream.encoded(lines))):
            self.feed_block(block, stream.distinct_lines(block.lower()))

    def feed_block(self, block: bytes, distinct: bytes) -> None:
        done = -1
        for hit in sorted(stream.lines_with(block, stream.possible_needles(_NEEDLES, distinct))):
            if hit > done:
                start, done = stream.line_at(block, hit)
                self._read(block[start:done].decode(errors="replace").strip())

    def _read(self, line: str) -> None:
        connection = re.search(_CONNECTED, line)
        if connection:
            self._gpudirect = bool(self._gpudirect or connection[2])
        if found := connection or re.search(_CHOSEN, line):
            if len(self._networks) < _MAX_NAMES:
                self._networks.setdefault(found[1].strip(), stream.excerpt(line, found.start()))
        elif re.search(r"NET/\w+ ?: Using \[", line):
            if len(self._ports) < _MAX_NAMES:
                self._ports.update(re.findall(_PORT, line))
        elif found := re.search(r"Selected [Pp]rovider is (\w+)", line):
            self._provider = found[1]
        elif found := re.search(r"[NR]CCL version (?:: )?(\d+\.\d+\.\d+)", line):
            self._version = found[1]
        elif found := re.search(r"NCCL INFO comm .* nNodes (\d{1,7})", line):
            self._nodes = max(self._nodes or 0, int(found[1]))
        else:
            better = (index for index in range(self._reason) if re.search(_REASONS[index][0], line))
            self._reason = next(better, self._reason)

    def result(self) -> Transport:
        order = ("socket", "ib", "roce", "other", "unknown")
        network = min(self._networks, key=lambda name: order.index(self._kind(name)), default=None)
        kind = self._kind(network) if network else "unknown"
        reason = None
        if kind == "socket":
            known = _REASONS[self._reason][1] if self._reason < len(_REASONS) else _NO_REASON
            reason = _TCP_PROVIDER if re.fullmatch(_FABRIC, network or "") else known
        return {
            "transport": kind,
            "evidence": self._networks[network] if network else "",
            "reason": reason,
            "network": network,
            "devices": list(self._ports),
            "gpudirect": self._gpudirect,
            "version": self._version,
            "node_count": self._nodes,
        }

    def _kind(self, network: str) -> str:
        if network == "Socket":
            return "socket"
        if re.fullmatch(_FABRIC, network):
            return "socket" if self._provider in ("tcp", "sockets") else "other"
        if re.fullmatch(_VERBS, network) or (network.startswith("NCCL RDMA Plugin") and self._ports):
            # NCCL calls both "IB". A RoCE port beside InfiniBand ones is the front-end or storage network.
            return "roce" if set(self._ports.values()) == {"RoCE"} else "ib"
        return "other" if re.fullmatch(_PLUGINS, network) else "unknown"


def nccl_transport(lines: Iterable[str]) -> Transport:
    reader = TransportReader()
    reader.feed_lines(lines)
    return reader.result()


def combine(transports: Iterable[str]) -> str:
    """Combine the nodes' transports. Any `socket` makes the job `socket`; otherwise any `unknown` makes it that."""
    kinds = set(transports)
    if "socket" in kinds:
        return "socket"
    if not kinds or "unknown" in kinds:
        return "unknown"
    return kinds.pop() if len(kinds) == 1 else "other"


def is_chatter(line: str) -> bool:
    """Whether a line is one of NCCL's INFO or TRACE lines, and holds nothing else that a user should see."""
    if "NCCL " not in line or "NCCL WARN" in line:
        return False
    return bool(re.search(r"(?:^|\] |:\d+ )NCCL (?:INFO|TRACE|CALL) ", line[: stream.CONTEXT]))
