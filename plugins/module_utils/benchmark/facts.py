"""Gather the facts that a benchmark needs about a node, without changing the node."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import TypedDict

from ..common.home import Home, is_ready
from ..common.run_model import is_live
from ..probe.facts import Facts
from ..probe.gather import probe
from ..runs.status import read_statuses
from .perftest import BANDWIDTH, LATENCY
from .rounds import is_benchmarking
from .runner import free_port


class BenchmarkFacts(TypedDict):
    probe: Facts
    live_runs: list[str]
    benchmarking: bool
    has_perftest: bool
    python: str
    has_python: bool
    environment_ready: bool  # only for an environment that Muster builds
    port: int  # a free one, for the agent


def gather_facts(home: Home, environment: Path) -> BenchmarkFacts:
    python = environment / "bin" / "python"
    return {
        "probe": probe(),
        "live_runs": sorted(name for name, status in read_statuses(home).items() if is_live(status)),
        "benchmarking": is_benchmarking(home),
        "has_perftest": all(map(shutil.which, (BANDWIDTH, LATENCY))),
        "python": str(python),
        "has_python": os.access(python, os.X_OK),
        "environment_ready": is_ready(environment),
        "port": free_port(),
    }
