"""Gather the facts that a launch needs from a node, in one call that changes nothing."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any, TypedDict

from ..benchmark.rounds import is_benchmarking
from ..common.home import Home, node_path
from ..common.ports import free_ports
from ..common.run_model import NodeStatus, Run, is_live
from ..environments.versions import Versions, ready_versions
from ..mpi.installs import find_mpi
from ..probe.facts import Facts
from ..probe.gather import probe
from ..runs import state
from ..runs.status import read_statuses
from ..slurm import scontrol
from ..slurm.commands import slurm
from ..slurm.login_shell import login_environment
from ..slurm.partitions import SINFO, CpuCount, Partition, cpu_count, read_partitions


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
    cpus: dict[str, CpuCount]  # by node
    max_cpus: dict[str, int]  # on one node, for the partitions that limit them
    profile_warning: str | None
    has_containers: bool
    python: str


class DataFacts(TypedDict):
    folder: str
    missing: list[str]  # the copies that are absent, or have been changed


class LiveRun(TypedDict):
    id: str
    folder: str
    after: list[str]  # see `Run`
    slurm_job: str | None
    save_grace: float
    run: Run | None  # only of the name that is being launched, which may replace it


class LaunchFacts(TypedDict):
    hardware: Facts
    paths: Paths
    live: dict[str, str]  # the working folders of live runs, by name, with this name's on other nodes of a shared home
    live_runs: dict[str, LiveRun]  # this node's, by name
    run_names: list[str]  # ended ones too
    benchmarking: bool
    unbuilt: list[str]  # of the folders that set-up builds
    versions: dict[str, Versions]  # of the ready environments among them
    has_python: bool
    missing_blobs: list[str]
    data: DataFacts | None  # only with launch_data
    free_ports: list[int]  # the one asked for comes first, if it is free
    mpi: OpenMpi | None  # only if the job needs it
    slurm: SlurmFacts | None  # only on a login node


def gather(home: Home, request: dict[str, Any]) -> LaunchFacts:
    name = request["name"]
    environment = home.environment(request)
    present = set(os.listdir(home.sources)) if home.sources.is_dir() else set()
    statuses = read_statuses(home)
    live_runs = {run: _live_run(status, run == name) for run, status in statuses.items() if is_live(status)}
    live = {run: statuses[run]["state"]["workdir"] for run in live_runs}
    if workdir := state.live_elsewhere(home, name):
        live[name] = workdir
    return {
        "hardware": probe(),
        "paths": {
            "run": str(home.run_folder(name)),
            "workdir": str(node_path(request["workdir"]) if request["workdir"] else home.work / name),
            "environment": str(environment),
            "library": str(home.library(request["library"])),
            "store": str(home.checkpoint_store(name)),
            "caches": str(home.caches),
            "login_home": str(node_path("~")),
        },
        "live": live,
        "live_runs": live_runs,
        "run_names": list(statuses),
        "benchmarking": is_benchmarking(home),
        "unbuilt": home.unbuilt(request["folders"]),
        "versions": ready_versions(home.root, request["folders"]),
        "has_python": os.access(environment / "bin" / "python", os.X_OK),
        "missing_blobs": [digest for digest in request["blobs"].split() if digest not in present],
        "data": _data(home.data(shared=request["backend"] == "slurm"), request["data"]) if request["data"] else None,
        "free_ports": free_ports(request["port"]),
        "mpi": _mpi() if request["mpi"] else None,
        "slurm": _slurm() if request["backend"] == "slurm" else None,
    }


def _data(folder: Path, copies: list[str]) -> DataFacts:
    from ..storage.data_copies import missing_copies

    return {"folder": str(folder), "missing": missing_copies(folder, copies)}


def _live_run(status: NodeStatus, in_full: bool) -> LiveRun:
    run = status["state"]["run"]
    return {
        "id": run["id"],
        "folder": status["folder"],
        "after": run.get("after", []),
        "slurm_job": status["state"]["slurm_job"],
        "save_grace": status["state"]["limits"]["save_grace"],
        "run": run if in_full else None,
    }


def _mpi() -> OpenMpi | None:
    mpi = find_mpi()
    return mpi and {
        "mpirun": str(mpi.mpirun),
        "environment": mpi.environment(os.environ),
        "speaks_ipv6": mpi.speaks_ipv6(),
    }


def _slurm() -> SlurmFacts:
    env, warning = login_environment()
    partitions = read_partitions(slurm(*SINFO, env=env))
    limits = {each["PartitionName"]: each.get("MaxCPUsPerNode", "") for each in scontrol.show("partition", env=env)}
    return {
        "partitions": partitions,
        "cpus": {node["NodeName"]: cpu_count(node) for node in scontrol.show("node", env=env)},
        "max_cpus": {name: int(limit) for name, limit in limits.items() if limit.isdecimal()},
        "profile_warning": warning,
        "has_containers": "--container-image" in slurm("srun", "--help", env=env),
        "python": sys.executable,
    }
