"""Verify that an environment's torch imports and can use this node's GPUs."""

from __future__ import annotations

import json
import os
from pathlib import Path

from ..common.errors import MusterError
from ..common.names import natural_key
from ..common.torch_proof import SCRIPT, Torch, proof_environment
from ..probe.deep.software import library_version
from ..probe.facts import Gpus
from ..probe.gpus import gpus
from ..probe.shell import library_path
from .folders import output_of
from .torch_builds import fitting_builds, misfit

TIMEOUT = 60
SKIP = "To skip this check, set venv_check_cuda=false."


def working_gpus(check_cuda: bool) -> Gpus | None:
    """None if there is no GPU to check. The preflight reports a driver that does not work."""
    found = gpus(TIMEOUT) if check_cuda else None
    if not (found and found["devices"]) or found["error"]:
        return None
    # With NVIDIA's cuda-compat, a newer libcuda stands in for the driver's own.
    on_path = (folder / "libcuda.so.1" for folder in library_path(os.environ))
    library = next((path.resolve().name.partition(".so.")[2] for path in on_path if path.exists()), None)
    if library := library or library_version("libcuda.so.1", TIMEOUT):
        for gpu in found["devices"] if found["vendor"] == "nvidia" else ():
            gpu["driver"] = max(gpu["driver"], library, key=natural_key)
    return found


class TorchUnusable(MusterError):
    """torch imports, but cannot use the GPUs. `fault` is `cpu_build`, `wrong_build` or `node`."""

    def __init__(self, fault: str, message: str) -> None:
        super().__init__(f"{message} {SKIP}")
        self.fault = fault


def verify_torch(python: Path, check_cuda: bool, variable: str | None = None) -> str | None:
    """Return torch's version, or None if it is not installed. Raise if it does not work here.

    `variable` names the user's own environment or image, if Muster did not build it.
    """
    found = working_gpus(check_cuda)
    command = [str(python), "-I", "-c", SCRIPT, *(["gpus"] if found else [])]
    answer = output_of(command, "torch was installed but does not import", env=proof_environment())
    torch: Torch | None = json.loads(answer.splitlines()[-1])
    if found and torch and torch["error"]:
        raise _explain(torch, found, variable)
    return torch["version"] if torch else None


def _explain(torch: Torch, found: Gpus, variable: str | None) -> TorchUnusable:
    builds, name, gpu = fitting_builds(found), f"torch {torch['version']}", found["devices"][0]
    if variable:
        choose = f"put in {variable} a torch that is built for {builds[0] if builds else 'this driver'}"
    else:
        choose = f"set venv_torch_backend={builds[0]}" if builds else "use launch_venv"
    is_amd = found["vendor"] == "amd"
    if torch["cuda"]:
        major, minor = map(int, torch["cuda"].split(".")[:2])
        if problem := misfit((major, minor), found):
            return TorchUnusable("wrong_build", f"{name} {problem}. To get a build that fits, {choose}.")
    elif not (is_amd and torch["hip"]):
        return TorchUnusable(
            "cpu_build",
            f"This node has GPUs, but {name} is a build without {'ROCm' if is_amd else 'CUDA'}. "
            f"Take it out of your index settings or requirements, or {choose}.",
        )
    failure = f"{name} cannot use this node's GPUs ({gpu['name']}, driver {gpu['driver']}): {torch['error']}\n"
    if any(words in str(torch["error"]) for words in ("no kernel image", "invalid device function", "too old")):
        return TorchUnusable("wrong_build", f"{failure}This build does not fit them. Use another version, or {choose}.")
    if is_amd:
        advice = "Look at `amd-smi list` and `dmesg`. The amdgpu driver may be too old for this ROCm."
    else:
        advice = "Look at nvidia-smi and, on a node with NVSwitch, at the nvidia-fabricmanager service."
    return TorchUnusable("node", f"{failure}{advice}")
