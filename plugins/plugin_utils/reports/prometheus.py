"""Render a report in Prometheus's text format, for the node exporter's textfile collector."""

from collections.abc import Iterable, Iterator, Mapping

from ...module_utils.preflight.model import Verdict
from .measurements import Measurements
from .report import Report

# Rising with severity, so that `max by (node)` gives a node's verdict and `> 0` is whatever did not pass.
LEVELS = {Verdict.PASS: 0, Verdict.UNKNOWN: 1, Verdict.WARN: 2, Verdict.FAIL: 3}
SCALE = "0 pass, 1 unknown, 2 warn, 3 fail"
ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

Sample = tuple[Mapping[str, str], float | None]


def metrics(report: Report) -> str:
    nodes = (({"node": node}, LEVELS[verdict]) for node, verdict in report.verdicts.items())
    checks = (
        ({"node": node, "check": check}, LEVELS[verdict])
        for node in report.findings
        for check, verdict in report.by_check(node).items()
    )
    prefix = f"muster_{report.kind}"
    lines = [
        *_gauge(f"{prefix}_timestamp_seconds", "When the report was made.", [({}, int(report.created.timestamp()))]),
        *_gauge(f"{prefix}_node_verdict", f"The node's worst verdict: {SCALE}.", nodes),
        *_gauge(f"{prefix}_check_verdict", f"One check's verdict on one node: {SCALE}.", checks),
        *(_measured(prefix, report.measurements) if report.measurements else ()),
    ]
    return "".join(f"{line}\n" for line in lines)


def _measured(prefix: str, measurements: Measurements) -> Iterator[str]:
    rails = [({"node": rail["node"], "port": rail["port"]}, rail) for rail in measurements["rails"]]
    yield from _gauge(
        f"{prefix}_rail_bytes_per_second",
        "RDMA write bandwidth of a port, in its slower direction.",
        ((labels, rail["gbps"] and round(rail["gbps"] * 1e9 / 8)) for labels, rail in rails),
    )
    yield from _gauge(
        f"{prefix}_rail_latency_seconds",
        "RDMA write latency of a port.",
        ((labels, rail["latency_us"] and round(rail["latency_us"] / 1e6, 12)) for labels, rail in rails),
    )
    yield from _gauge(
        f"{prefix}_bus_bytes_per_second",
        "All-reduce bus bandwidth at the largest message size.",
        (
            ({"check": curve["check"], "test": curve["name"]}, round(curve["points"][-1]["busbw"] * 1e9))
            for curve in measurements["curves"]
        ),
    )
    if burned := [({"node": gpu["node"], "device": gpu["device"]}, gpu) for gpu in measurements.get("burn", [])]:
        yield from _gauge(
            f"{prefix}_burn_flops_per_second",
            "Sustained speed of matrix products in the burn-in.",
            ((labels, gpu["tflops"] and round(gpu["tflops"] * 1e12)) for labels, gpu in burned),
        )
        yield from _gauge(
            f"{prefix}_burn_memory_bytes_per_second",
            "Memory bandwidth in the burn-in.",
            ((labels, gpu["memory_rate"] and round(gpu["memory_rate"] * 1e9)) for labels, gpu in burned),
        )


def _gauge(name: str, meaning: str, samples: Iterable[Sample]) -> Iterator[str]:
    yield f"# HELP {name} {meaning}"
    yield f"# TYPE {name} gauge"
    for labels, value in samples:
        if value is not None:
            pairs = ",".join(f'{key}="{text.translate(ESCAPES)}"' for key, text in labels.items())
            yield f"{name}{{{pairs}}} {value}" if pairs else f"{name} {value}"
