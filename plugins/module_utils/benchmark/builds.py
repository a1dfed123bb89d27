"""Find all_reduce_perf on a node, or build it from the nccl-tests source."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from ..common.errors import MusterError
from ..common.home import Home, is_ready, node_path
from ..environments.folders import build_once, output_of
from ..environments.repositories import check_out
from ..environments.url_credentials import Logins, masking
from ..mpi.installs import MpiInstall, find_mpi
from ..probe.programs import Program
from .model import NcclTestsBuild

PROGRAM = "all_reduce_perf"
# Where providers' images and guides install it.
SEARCH_PATHS = ("/opt/nccl-tests/build", "/opt/nccl_tests/build", "/opt/nccl-test/build", "~/nccl-tests/build")


class BuildSpec(TypedDict):
    """The variables of the role nccl_tests, without their prefix."""

    path: str | None
    repo: str
    ref: str
    arch: str | None
    cuda_home: str | None
    mpi_home: str | None


class NcclInstall(NamedTuple):
    header: Path
    library: Path


def ensure_build(home: Home, environment: Path, spec: BuildSpec, logins: Logins, check_mode: bool) -> dict[str, Any]:
    mpi = find_mpi(spec["mpi_home"])
    nccl = _job_nccl(environment)
    cuda = _cuda_home(spec["cuda_home"])
    folders = [nccl and nccl.library.parent, cuda and cuda / "lib64"]
    libraries = [str(folder) for folder in folders if folder and not str(folder).startswith("/usr/lib")]
    env = {**os.environ, **run_environment(mpi, libraries, os.environ)}

    def result(program: Path, changed: bool) -> dict[str, Any]:
        build: NcclTestsBuild = {"program": str(program), "libraries": libraries, "mpi_home": spec["mpi_home"]}
        return {"changed": changed, "build": build}

    existing = _given_program(spec["path"], env) if spec["path"] else _installed_program(env)
    if existing:
        return result(existing, changed=False)
    if cuda is None:
        raise MusterError(
            "nvcc was not found. Install the CUDA toolkit, or set nccl_tests_cuda_home or nccl_tests_path."
        )
    if mpi is None:
        raise MusterError("Open MPI was not found. Install openmpi-bin and libopenmpi-dev, or set nccl_tests_mpi_home.")
    if nccl is None:
        raise MusterError(
            f"Neither {environment} nor the system has NCCL with its header. Use a CUDA build of torch, add "
            "nvidia-nccl-cu12 or nvidia-nccl-cu13 to venv_packages, or install libnccl-dev."
        )
    arch = _architectures(spec["arch"])
    inputs = {"repo": spec["repo"], "ref": spec["ref"], "arch": arch, "nccl": str(nccl.library), "cuda": str(cuda)}
    inputs["mpi"] = str(mpi.prefix)
    cache_key = json.dumps([inputs, hashlib.sha256(nccl.header.read_bytes()).hexdigest()])
    folder = home.nccl_builds / hashlib.sha256(cache_key.encode()).hexdigest()[:16]
    if check_mode:
        return result(folder / PROGRAM, not is_ready(folder))

    def build_program() -> dict[str, Any]:
        if missing := [tool for tool in ("git", "make", "g++") if not shutil.which(tool)]:
            raise MusterError(f"Building nccl-tests needs {', '.join(missing)}. Install git and build-essential.")
        # make cannot handle a space in a path, so it builds in a temporary folder with links to its inputs.
        with tempfile.TemporaryDirectory() as name:
            advice = "Set nccl_tests_repo to a copy that the node can reach, and nccl_tests_ref to a revision of it."
            check_out(spec["repo"], spec["ref"], Path(name, "source"), logins, advice)
            shutil.move(_compile(Path(name), cuda, nccl, mpi, arch, env), folder / PROGRAM)
        output_of([folder / PROGRAM, "--help"], f"{PROGRAM} was built but does not start", env=env)
        return inputs

    with masking([]):
        return result(folder / PROGRAM, build_once(folder, build_program))


def run_environment(mpi: MpiInstall | None, libraries: list[str], base: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to `base`. The program has no rpath to NCCL, CUDA or MPI."""
    env = mpi.environment(base) if mpi else {}
    inherited = env.get("LD_LIBRARY_PATH", base.get("LD_LIBRARY_PATH"))
    return {**env, "LD_LIBRARY_PATH": ":".join(filter(None, [*libraries, inherited]))}


def _given_program(path: str, env: dict[str, str]) -> Path:
    given = node_path(path)
    for program in (given, given / PROGRAM, given / "build" / PROGRAM):
        if program.is_file():
            output_of([program, "--help"], f"{program} (nccl_tests_path) does not start", env=env)
            return program
    raise MusterError(f"nccl_tests_path is {path}, and this node has no {PROGRAM} there.")


def _installed_program(env: dict[str, str]) -> Path | None:
    """Find a build that starts and has MPI. Without MPI, each process under mpirun would test itself alone."""
    for program in [Path(shutil.which(PROGRAM) or ""), *(node_path(path) / PROGRAM for path in SEARCH_PATHS)]:
        try:
            if program.is_file() and b"MPI_Init" in program.read_bytes():
                output_of([program, "--help"], "", env=env)
                return program
        except (MusterError, OSError):
            continue
    return None


def _job_nccl(environment: Path) -> NcclInstall | None:
    """Find NCCL in torch's wheels, else in a conda environment, else on the system."""
    wheels = environment.glob("lib/python3*/*-packages/nvidia/nccl")
    for root in (*wheels, environment, Path("/usr/local"), Path("/usr")):
        libraries = [path for lib in ("lib", "lib64", "lib/*-linux-gnu") for path in root.glob(f"{lib}/libnccl.so.2")]
        if libraries and (root / "include" / "nccl.h").is_file():
            return NcclInstall(root / "include" / "nccl.h", libraries[0])
    return None


def _cuda_home(given: str | None) -> Path | None:
    if given:
        if not (node_path(given) / "bin" / "nvcc").exists():
            raise MusterError(f"nccl_tests_cuda_home is {given}, and this node has no bin/nvcc there.")
        return node_path(given).resolve()
    candidates = [
        "/usr/local/cuda/bin/nvcc",
        shutil.which("nvcc"),
        *sorted(Path("/usr/local").glob("cuda-*/bin/nvcc"))[::-1],
    ]
    return next((Path(nvcc).resolve().parents[1] for nvcc in candidates if nvcc and os.path.exists(nvcc)), None)


def _architectures(given: str | None) -> str:
    """The compute capabilities to build for, such as "80 90". Building for the node's GPUs alone saves minutes."""
    if not given:
        __, listing = Program(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"], 60).result()
        given = " ".join(re.findall(r"^\d+\.\d$", listing, re.MULTILINE))
        if not given:
            raise MusterError(
                f"The GPU to build for is not known: {' '.join(listing.split())[:200]}. "
                "Set nccl_tests_arch, to 90 for an H100."
            )
    return " ".join(sorted(set(given.replace(".", "").split())))


def _compile(work: Path, cuda: Path, nccl: NcclInstall, mpi: MpiInstall, arch: str, env: dict[str, str]) -> Path:
    links = {
        "nccl/include": nccl.header.parent,
        "nccl/lib/libnccl.so": nccl.library,  # the wheel has only libnccl.so.2, which the linker ignores
        "mpi": mpi.development_home(),
    }
    for name, target in links.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).symlink_to(target)
    gencode = " ".join(f"-gencode=arch=compute_{number},code=sm_{number}" for number in arch.split())
    program = work / "build" / PROGRAM
    variables = {"MPI": 1, "MPI_HOME": work / "mpi", "NCCL_HOME": work / "nccl", "CUDA_HOME": cuda}
    variables.update(NVCC_GENCODE=gencode, BUILDDIR=program.parent)
    command = ["make", "-C", str(work / "source" / "src"), f"-j{min(os.cpu_count() or 1, 8)}", str(program)]
    output_of(
        [*command, *(f"{name}={value}" for name, value in variables.items())], "nccl-tests did not build", env=env
    )
    return program
