"""All that a launch must know of a node, learnt in one call that changes nothing."""

from __future__ import annotations

import os
import sys
from typing import Any, TypedDict

from ..benchmark.rounds import is_benchmarking
from ..common.home import Home, node_path
from ..common.ports import free_ports
from ..common.run_model import BATCH, is_live
from ..mpi.installs import find_mpi
from ..probe.crusoe_image import Image, discover
from ..probe.facts import Facts
from ..probe.gather import probe
from ..runs import state
from ..slurm.commands import slurm
from ..slurm.partitions import SINFO, Partition, read_partitions


class Paths(TypedDict):
    """Absolute, as the command file needs them."""

    run: str
    workdir: str
    environment: str
    library: str
    store: str
    caches: str
    login_home: str


class OpenMpi(TypedDict):
    mpirun: str
    environment: dict[str, str]
    speaks_ipv6: bool


class SlurmFacts(TypedDict):
    partitions: list[Partition]
    has_containers: bool
    python: str


class LaunchFacts(TypedDict):
    facts: Facts
    image: Image
    paths: Paths
    live: dict[str, str]  # the working folders of live runs, by name
    benchmarking: bool
    unbuilt: list[str]  # of the folders that set-up builds
    has_python: bool
    missing_blobs: list[str]
    free_ports: list[int]  # the one asked for comes first, if it is free
    mpi: OpenMpi | None  # only if the job needs it
    slurm: SlurmFacts | None  # likewise


def survey(home: Home, wish: dict[str, Any]) -> LaunchFacts:
    name = wish["name"]
    environment = home.environment(wish)
    present = set(os.listdir(home.sources)) if home.sources.is_dir() else set()
    facts = probe()
    live = {run: view["state"]["workdir"] for run, view in state.views(home).items() if is_live(view)}
    if workdir := state.live_elsewhere(home, name):
        live[name] = workdir
    return {
        "facts": facts,
        "image": discover(facts),
        "paths": {
            "run": str(home.run_folder(name)),
            "workdir": str(node_path(wish["workdir"]) if wish["workdir"] else home.work / name),
            "environment": str(environment),
            "library": str(home.library(wish["library"])),
            "store": str(home.checkpoint_store(name)),
            "caches": str(home.caches),
            "login_home": str(node_path("~")),
        },
        "live": live,
        "benchmarking": is_benchmarking(home),
        "unbuilt": home.unbuilt(wish["folders"]),
        "has_python": os.access(environment / "bin" / "python", os.X_OK),
        "missing_blobs": [digest for digest in wish["blobs"].split() if digest not in present],
        "free_ports": free_ports(wish["port"]),
        "mpi": _mpi() if wish["mpi"] else None,
        "slurm": _slurm() if home.node == BATCH else None,
    }


def _mpi() -> OpenMpi | None:
    mpi = find_mpi()
    return mpi and {
        "mpirun": str(mpi.mpirun),
        "environment": mpi.environment(os.environ),
        "speaks_ipv6": mpi.speaks_ipv6(),
    }


def _slurm() -> SlurmFacts:
    return {
        "partitions": read_partitions(slurm(*SINFO)),
        "has_containers": "--container-image" in slurm("srun", "--help"),
        "python": sys.executable,
    }
