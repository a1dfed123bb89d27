"""Decide which of PyTorch's builds can run on a node's GPUs and driver."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..probe.facts import Gpus

Release = tuple[int, int]


class CudaBuild(NamedTuple):
    release: Release
    driver: int  # the oldest. Within a major release of CUDA, a newer build runs on an older driver.
    oldest_gpu: Release  # compute capabilities
    newest_gpu: Release

    @property
    def name(self) -> str:
        return f"cu{self.release[0]}{self.release[1]}"


# In order of preference. The GPUs are those of torch 2.13's builds, or of the last torch that had the build.
CUDA_BUILDS = (
    CudaBuild((13, 0), 580, (7, 5), (12, 9)),
    CudaBuild((12, 6), 525, (5, 0), (9, 9)),
    CudaBuild((12, 9), 525, (7, 5), (12, 9)),
    CudaBuild((12, 8), 525, (7, 0), (12, 9)),
    CudaBuild((12, 4), 525, (5, 0), (9, 9)),
    CudaBuild((12, 1), 525, (5, 0), (9, 9)),
    CudaBuild((11, 8), 450, (3, 7), (9, 9)),
)
ROCM_RELEASES = ("7.2", "7.1", "7.0", "6.4", "6.3", "6.2.4", "6.2", "6.1")
_RUNTIME = re.compile(r"(?:nvidia-cuda-runtime(?:-cu\d+)?|cuda-toolkit)==(\d+)\.(\d+)")


def fitting_builds(gpus: Gpus) -> list[str]:
    """Return the values of venv_torch_backend that suit the GPUs, the best first."""
    if gpus["vendor"] == "amd":
        needs_7 = any(gpu["compute_cap"] not in ("gfx908", "gfx90a", "gfx942") for gpu in gpus["devices"])
        return [f"rocm{release}" for release in ROCM_RELEASES if release >= "7" or not needs_7]
    return [build.name for build in CUDA_BUILDS if not misfit(build.release, gpus)]


def cuda_release(packages: Sequence[str]) -> Release | None:
    """Return the CUDA release of the torch in a list of `name==version`, if the list shows it beyond doubt."""
    torch = next((package for package in packages if package.startswith("torch==")), "")
    if not torch or "+" in torch:
        named = re.search(r"\+cu(\d\d)(\d)$", torch)
        return (int(named[1]), int(named[2])) if named else None
    releases = {(int(found[1]), int(found[2])) for found in map(_RUNTIME.match, packages) if found}
    return releases.pop() if len(releases) == 1 else None  # another package may bring a second one


def misfit(release: Release, gpus: Gpus, any_driver: bool = False) -> str | None:
    """Return why a build for this release of CUDA cannot run here, or None if nothing is known against it."""
    built = f"is built for CUDA {release[0]}.{release[1]}"
    if gpus["vendor"] == "amd":
        return f"{built}, and this node has {gpus['devices'][0]['name']}"
    same_major = [build for build in CUDA_BUILDS if build.release[0] == release[0]]
    if not (build := min(same_major, key=lambda each: abs(each.release[1] - release[1]), default=None)):
        return None
    for gpu in gpus["devices"]:
        major, __, minor = (gpu["compute_cap"] or "").partition(".")
        # A GPU that is newer than this table may run the newest build's PTX.
        capability = min((int(major), int(minor)), CUDA_BUILDS[0].newest_gpu) if major else None
        if capability and not build.oldest_gpu <= capability <= build.newest_gpu:
            return f"{built}, and has no code for {gpu['name']} (compute capability {gpu['compute_cap']})"
        driver = gpu["driver"].partition(".")[0]
        if not any_driver and driver.isdecimal() and int(driver) < build.driver:
            return f"{built}, which needs driver {build.driver} or later, and this node has {gpu['driver']}"
    return None
