"""Discover the InfiniBand topology with `ibnetdiscover`."""

from __future__ import annotations

import re
import time

from ..facts import Adapter
from .facts import Cable, PortDetail, Sweep
from .software import start

LINK = re.compile(
    r"^(?P<kind>CA|SW) +\d+ +(?P<port>\d+) 0x(?P<guid>[0-9a-f]{16}) +(?P<width>\S+) +(?P<speed>\S+) - "
    r"(?P<far_kind>CA|SW) +\d+ +(?P<far_port>\d+) 0x(?P<far_guid>[0-9a-f]{16}) "
    r"\( '(?P<name>.*)' - '(?P<far_name>.*)' \)",
    re.MULTILINE,
)


def sweeps(adapters: list[Adapter], details: dict[str, PortDetail], timeout: float) -> list[Sweep]:
    """Sweep each subnet once, since rails may be separate subnets. Return nothing where sweeps are not permitted."""
    results: list[Sweep] = []
    deadline = time.monotonic() + timeout
    for port in (port for adapter in adapters if not adapter["node_local"] for port in adapter["ports"]):
        guid = details[f"{port['device']}:{port['number']}"]["guid"]
        is_infiniband = port["link_layer"] in ("InfiniBand", None)  # libibumad assumes it where the file is missing
        if not guid or not is_infiniband or port["physical_state"] != "LinkUp":
            continue
        if (remaining := deadline - time.monotonic()) > 0 and not any(guid in sweep["adapters"] for sweep in results):
            where = ("--Ca", port["device"], "--Port", str(port["number"]))
            succeeded, output = start("ibnetdiscover", "--ports", *where, timeout=remaining).result()
            if succeeded and (sweep := read_sweep(output))["adapters"]:
                results.append(sweep)
    return results


def read_sweep(output: str) -> Sweep:
    sweep: Sweep = {"adapters": {}, "trunks": []}
    for row in LINK.finditer(output):
        link: Cable = {
            "rate": f"{row['width']} {row['speed']}",
            "near": f"{row['name']} port {row['port']}",
            "far": f"{row['far_name']} port {row['far_port']}",
        }
        if row["kind"] == "CA":
            sweep["adapters"][row["guid"]] = link
        elif row["far_kind"] == "SW" and (row["guid"], row["port"]) < (row["far_guid"], row["far_port"]):
            sweep["trunks"].append(link)
    return sweep
