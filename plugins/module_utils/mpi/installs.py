"""Find Open MPI on a node. HPC-X includes one, which is not on the PATH until its init script is sourced."""

from __future__ import annotations

import glob
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..common.errors import MusterError
from ..common.home import node_path
from ..probe.programs import Program

# After the PATH: HPC-X, MLNX_OFED, AWS's EFA installer, a local build, and Red Hat's package.
SEARCH_PATHS = (
    "/opt/hpcx*/ompi",
    "/usr/mpi/gcc/openmpi-*",
    "/opt/amazon/openmpi",
    "/usr/local/mpi",
    "/opt/openmpi*",
    "/usr/lib64/openmpi",
)


class MpiInstall(NamedTuple):
    prefix: Path
    mpirun: Path

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """What to add to `base` for this MPI's programs, and for programs that are linked to it."""
        if self.prefix == Path("/usr"):
            return {}
        # HPC-X is built in one place and unpacked in another, beside the libraries that it needs.
        siblings = [self.prefix.parent / name / "lib" for name in ("ucx", "ucc", "hcoll", "sharp")]
        libraries = [str(folder) for folder in (self.prefix / "lib", *siblings) if folder.is_dir()]
        return {
            "OPAL_PREFIX": str(self.prefix),
            "PATH": f"{self.prefix / 'bin'}:{base.get('PATH', os.defpath)}",
            "LD_LIBRARY_PATH": ":".join(filter(None, [*libraries, base.get("LD_LIBRARY_PATH")])),
        }

    def development_home(self) -> Path:
        """The folder with include/mpi.h and lib/libmpi.so. Debian keeps them apart from the programs."""
        for home in (self.prefix, *self.prefix.glob("lib/*/openmpi")):
            if (home / "include" / "mpi.h").exists():
                return home
        raise MusterError(f"The Open MPI in {self.prefix} has no mpi.h. Install libopenmpi-dev.")

    def speaks_ipv6(self) -> bool:
        """IPv6 support is a build option of Open MPI, and is off by default."""
        command = ["env", f"OPAL_PREFIX={self.prefix}", str(self.prefix / "bin" / "ompi_info")]
        return "IPv6 support: no" not in Program(command, 60).result()[1]


def find_mpi(home: str | None = None) -> MpiInstall | None:
    """The Open MPI in `home`, which may also be HPC-X's own folder, or else the first that the node has."""
    if home:
        prefixes = [node_path(home), node_path(home) / "ompi"]
        if prefixes[0].match("/usr/lib/*/openmpi"):  # Debian's MPI_HOME, whose programs are in /usr/bin
            prefixes.append(Path("/usr"))
    else:
        on_path = shutil.which("ompi_info")
        prefixes = [Path(on_path).resolve().parents[1]] if on_path else []
        prefixes += [Path(path) for pattern in SEARCH_PATHS for path in sorted(glob.glob(pattern), reverse=True)]
    for prefix in prefixes:
        # Where MPICH is installed too, Debian's plain `mpirun` may be that one.
        for name in ("mpirun.openmpi", "mpirun"):
            if os.access(prefix / "bin" / name, os.X_OK):
                return MpiInstall(prefix, prefix / "bin" / name)
    if home:
        raise MusterError(f"{home} has no bin/mpirun on this node. Name the folder of Open MPI or of HPC-X.")
    return None
