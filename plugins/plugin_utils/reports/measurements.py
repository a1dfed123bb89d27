"""Define the benchmark measurements that a report stores and draws. A value that was not measured is None."""

from typing import NotRequired, TypedDict

from ...module_utils.preflight.model import Verdict


class RailMeasurement(TypedDict):
    """One cell of the heat map: a port's best result with any partner."""

    node: str
    rail: int  # the column: the port's index among the node's rails, from 0
    port: str  # "mlx5_4:1"
    peer: str | None  # the node at the other end
    link_gbps: float | None  # the rate that the port should have
    gbps: float | None  # in the slower direction
    latency_us: float | None
    verdict: Verdict  # the worse of its bandwidth and latency verdicts


class Point(TypedDict):
    size_bytes: int
    busbw: float  # bus bandwidth, in GB/s


class Curve(TypedDict):
    """An all-reduce over message sizes."""

    name: str  # for a legend, and unique: "all_reduce_perf on node-3"
    check: str  # curves of one check belong on one chart
    nodes: list[str]
    points: list[Point]  # by rising size, and never empty
    expected_busbw: float | None  # what the largest size should reach, if that is known


class BurnRecord(TypedDict):
    """The burn-in of one GPU, or of the CPU of a node that has none. Rates are in GB/s, and times are in UTC."""

    node: str
    hostname: str  # the name that the provider is more likely to know
    device: str  # "GPU 3"
    model: str
    serial: str | None
    uuid: str | None
    pci: str | None
    driver: str | None
    software: str | None
    began: str | None
    ended: str | None
    verdict: Verdict
    evidence: list[str]  # of each failure and warning, with its time
    dtype: str | None
    hash: str | None  # of the seeded product
    products: int  # how many were compared
    tflops: float | None  # the median of the second half
    tflops_over_time: list[float]
    data_sheet_tflops: float | None
    memory_tested_bytes: int | None
    memory_rate: float | None  # bytes read and written
    to_host_rate: float | None
    to_device_rate: float | None
    peer_copy_rate: float | None  # to the slowest of the node's other GPUs
    ecc_corrected: int | None  # new errors
    ecc_uncorrected: int | None
    max_temperature_c: float | None
    power_w: float | None  # the median under load
    clock_mhz: float | None
    throttle_reasons: list[str] | None


class Measurements(TypedDict):
    rails: list[RailMeasurement]
    curves: list[Curve]
    burn: NotRequired[list[BurnRecord]]
