"""All that a benchmark must know of a node, learnt in one call that changes nothing."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import TypedDict

from ..common.home import Home, is_ready
from ..common.run_model import is_live
from ..probe.crusoe_image import discover
from ..probe.facts import Facts
from ..probe.gather import probe
from ..runs import state
from .perftest import BANDWIDTH, LATENCY
from .rounds import is_benchmarking
from .runner import free_port


class BenchmarkFacts(TypedDict):
    probe: Facts
    image_env: dict[str, str]
    live: list[str]  # the names of live runs
    benchmarking: bool
    has_perftest: bool
    python: str
    has_python: bool
    built: bool  # the environment, if it is one of ours
    port: int


def gather_facts(home: Home, environment: Path) -> BenchmarkFacts:
    python = environment / "bin" / "python"
    facts = probe()
    return {
        "probe": facts,
        "image_env": discover(facts)["env"],
        "live": sorted(name for name, view in state.read_statuses(home).items() if is_live(view)),
        "benchmarking": is_benchmarking(home),
        "has_perftest": all(map(shutil.which, (BANDWIDTH, LATENCY))),
        "python": str(python),
        "has_python": os.access(python, os.X_OK),
        "built": is_ready(environment),
        "port": free_port(),
    }
