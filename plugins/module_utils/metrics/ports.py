"""Sample the traffic and the errors of a node's RDMA ports."""

from __future__ import annotations

import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ..probe import kernel, rdma
from .rows import Row, rounded

# Each read queries the adapter's firmware, so only these are read.
ERROR_COUNTERS = ("symbol_error", "port_rcv_errors", "link_error_recovery", "local_link_integrity_errors")
BITS_PER_COUNT = 32  # port_xmit_data and port_rcv_data count words of four bytes
# What EFA and Broadcom's adapters have instead. They count bytes.
OWN_COUNTERS = {"port_xmit_data": "tx_bytes", "port_rcv_data": "rx_bytes", "port_rcv_errors": "rx_drops"}


class PortSample(NamedTuple):
    is_active: bool
    counters: dict[str, int | None]


class PortSampler:
    """Samples the RDMA ports that were active when it was made."""

    def __init__(self, root: Path = rdma.DEVICES) -> None:
        adapters = [adapter for adapter in rdma.adapters(root) if not adapter["node_local"]]
        ports = (port for adapter in adapters for port in adapter["ports"] if port["state"] == "ACTIVE")
        self._folders = {
            f"{port['device']}:{port['number']}": root / port["device"] / "ports" / str(port["number"])
            for port in ports
        }
        self._last, self._last_time = self._read(), time.monotonic()
        self._errors: Counter[str] = Counter()
        self._downs: Counter[str] = Counter()
        self._uncounted: set[str] = set()  # seen down, while link_downed has not yet risen
        self.notes: list[str] = []
        self.warnings: dict[str, str] = {}

    @property
    def has_ports(self) -> bool:
        return bool(self._folders)

    def _read(self) -> dict[str, PortSample]:
        names = ("port_xmit_data", "port_rcv_data", "link_downed", *ERROR_COUNTERS)
        return {
            port: PortSample(
                is_active=(kernel.text(folder / "state") or "").endswith("ACTIVE"),
                counters={name: _count(folder, name) for name in names},
            )
            for port, folder in self._folders.items()
        }

    def sample(self, now: float) -> Row:
        if not self._folders:
            return {}
        before, seconds = self._last, max(now - self._last_time, 0.001)
        self._last, self._last_time = self._read(), now
        row: Row = {"ports": list(self._folders), "sent_gbps": [], "received_gbps": [], "errors": []}
        for port, sample in self._last.items():
            rises = {name: _rise(before[port].counters[name], count) for name, count in sample.counters.items()}
            for key, name in (("sent_gbps", "port_xmit_data"), ("received_gbps", "port_rcv_data")):
                words = rises[name]
                row[key].append(None if words is None else rounded(round(words * BITS_PER_COUNT / seconds / 1e9, 3), 3))
            row["errors"].append(sum(rises[name] or 0 for name in ERROR_COUNTERS))
            self._errors[port] += row["errors"][-1]
            self._count_downs(port, rises["link_downed"] or 0, before[port].is_active and not sample.is_active)
        self.notes = [
            f"{port} has had {count} link errors in this run" for port, count in self._errors.items() if count
        ]
        downs = [f"{port} went down {_times(count)}" for port, count in self._downs.items() if count]
        self.notes += downs
        if downs:
            self.warnings["link"] = f"The link of {', and '.join(downs[:4])} in this run. Have its cable checked."
        return row

    def _count_downs(self, port: str, counted: int, has_gone_down: bool) -> None:
        """RoCE ports may lack the counter, and a short outage between two samples shows only in the counter."""
        if counted:
            self._downs[port] += counted - (port in self._uncounted and not has_gone_down)
            self._uncounted.discard(port)
        elif has_gone_down:
            self._downs[port] += 1
            self._uncounted.add(port)


def _count(port: Path, name: str) -> int | None:
    if (count := kernel.number(port / "counters" / name)) is not None or name not in OWN_COUNTERS:
        return count
    own = kernel.number(port / "hw_counters" / OWN_COUNTERS[name])
    return own // 4 if own is not None and name.endswith("_data") else own


def _rise(before: int | None, after: int | None) -> int | None:
    """None if a counter is missing or was reset."""
    return None if before is None or after is None or after < before else after - before


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"
