"""Define the benchmark measurements that a report stores and draws. A value that was not measured is None."""

from typing import TypedDict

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


class Measurements(TypedDict):
    rails: list[RailMeasurement]
    curves: list[Curve]
