"""Report what an image offers a job on this node. This runs in the container."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys

from ..common.torch_proof import SCRIPT, proof_environment
from ..common.verbs import verbs_devices
from .model import ImageContents

GPU_TIMEOUT = 300

# It prints the version without importing torch, which takes seconds.
_FIND_TORCH = """
import importlib.metadata, importlib.util
if importlib.util.find_spec("torch"):
    print("\\n" + next((each.version for each in importlib.metadata.distributions(name="torch")), "unknown"))
"""


def inspect_image(python: str | None, programs: list[str], count_gpus: bool, list_verbs: bool) -> ImageContents:
    """`python` is the job's, if that is not the image's."""
    python = python if python and os.access(python, os.X_OK) else sys.executable
    torch = _last_line(python, _FIND_TORCH) or None
    gpus, gpu_error = None, None
    if torch and count_gpus:
        answer = _last_line(python, SCRIPT, "gpus")
        proof = json.loads(answer) if answer.startswith("{") else None
        gpus, gpu_error = (proof["gpus"], proof["error"]) if proof else (0, "it crashed or hung")
    devices, verbs_error = verbs_devices() if list_verbs else ([], None)
    return {
        "programs": list(filter(shutil.which, programs)),
        "torch": torch,
        "gpus": gpus,
        "gpu_error": gpu_error,
        "verbs_devices": devices,
        "verbs_error": verbs_error,
    }


def _last_line(python: str, script: str, *arguments: str) -> str:
    try:
        done = subprocess.run(
            [python, "-c", script, *arguments],
            env=proof_environment(),
            capture_output=True,
            errors="replace",
            timeout=GPU_TIMEOUT,
            check=True,
        )
    except subprocess.SubprocessError:
        return ""
    return done.stdout.strip().rpartition("\n")[2]
