"""Validate the variables of the roles benchmark and nccl_tests."""

import math
import re
from dataclasses import dataclass
from typing import Any

from ...module_utils.benchmark.builds import BuildSpec
from ...module_utils.benchmark.model import TestKind
from ...module_utils.common.errors import MusterError
from ...module_utils.common.names import listed, split_names
from ...module_utils.environments.url_credentials import logins_in, without_logins
from ..config import parsing
from ..config.job_values import worker_environment
from ..config.settings import Settings
from ..setup.environment import login_args
from ..workloads.setup_plan import ROLES as SETUP_ROLES
from ..workloads.setup_plan import environment_folder

ROLES = (*SETUP_ROLES, "nccl_tests", "benchmark")
MIN_SIZE, MAX_SIZE = 1 << 10, 1 << 36
SHARED_OPTIONS = ("tests", "thresholds", "max_size", "burn_seconds")


@dataclass(frozen=True)
class Thresholds:
    link: float
    published: float
    peers: float
    cpu_peers: float
    latency_us: float


@dataclass(frozen=True)
class BenchmarkOptions:
    tests: list[TestKind]
    thresholds: Thresholds
    max_size: int | None
    timeout: float
    burn_seconds: float
    env: dict[str, str]
    bw_args: list[str]
    lat_args: list[str]
    allow_busy: bool


def read_options(settings: Settings) -> BenchmarkOptions:
    thresholds, size = settings["benchmark_thresholds"], settings["benchmark_max_size"]
    for name, value in thresholds.items():
        if value is None or not (value > 0 if name == "latency_us" else 0 <= value <= 1):
            wanted = "a time above 0" if name == "latency_us" else "a share from 0 to 1, such as 0.9"
            raise MusterError(f"benchmark_thresholds.{name} is {value}. Give {wanted}.")
    if size is not None and not MIN_SIZE <= size <= MAX_SIZE:
        raise MusterError(f"benchmark_max_size is {size} bytes. Give a size from 1K to 64G, such as 512M.")
    if not settings["benchmark_timeout"] > 0:
        raise MusterError("benchmark_timeout must be a number of seconds above 0.")
    if not 0 < (settings["benchmark_burn_seconds"] or 0) < math.inf:
        raise MusterError("benchmark_burn_seconds must be a number of seconds above 0.")
    if not settings["benchmark_tests"]:
        raise MusterError("benchmark_tests is empty. Name some of perftest, nccl_tests, torch and burn.")
    return BenchmarkOptions(
        tests=settings["benchmark_tests"],
        thresholds=Thresholds(**thresholds),
        max_size=size,
        timeout=settings["benchmark_timeout"],
        burn_seconds=settings["benchmark_burn_seconds"],
        env=worker_environment(settings, "muster_env")
        | parsing.environment("benchmark_env", settings["benchmark_env"]),
        bw_args=parsing.words("benchmark_bw_args", settings["benchmark_bw_args"]),
        lat_args=parsing.words("benchmark_lat_args", settings["benchmark_lat_args"]),
        allow_busy=settings["benchmark_allow_busy"],
    )


def shared_options(by_host: dict[str, BenchmarkOptions]) -> BenchmarkOptions:
    """The first host's options, after checking that all hosts agree on those that the scheduler uses."""
    (first, options), *others = by_host.items()
    for name in SHARED_OPTIONS:
        if differing := [host for host, other in others if getattr(other, name) != getattr(options, name)]:
            raise MusterError(
                f"benchmark_{name} differs between {first} and {listed(differing)}, but must be the same on all hosts."
            )
    return options


def environment_args(settings: Settings) -> dict[str, Any]:
    """The arguments that tell a node where the job's environment is."""
    folder = environment_folder(settings)
    return {"venv": folder, "environment": None} if settings["launch_venv"] else {"venv": None, "environment": folder}


def build_args(settings: Settings) -> dict[str, Any]:
    """The arguments of the module nccl_build, apart from those that locate muster_home."""
    given = settings["nccl_tests_arch"]
    arch = [word.removeprefix("sm_").replace(".", "") for word in split_names(given or "")]
    if not all(re.fullmatch(r"\d{2,3}[af]?", word) for word in arch):
        raise MusterError(f"nccl_tests_arch is {given!r}. Give a compute capability, such as 90 for an H100.")
    spec: BuildSpec = {
        "path": settings["nccl_tests_path"],
        "repo": without_logins(settings["nccl_tests_repo"]),
        "ref": settings["nccl_tests_ref"],
        "arch": " ".join(arch) or None,
        "cuda_home": settings["nccl_tests_cuda_home"],
        "mpi_home": settings["nccl_tests_mpi_home"],
    }
    return {"spec": spec, **environment_args(settings), **login_args(logins_in(settings["nccl_tests_repo"]))}
