"""Report on one node of a Slurm job: `python -m muster_node.operations.slurm_check FOLDER GPUS TORCH_SOURCE`."""

from __future__ import annotations

import os
import shutil
import signal
import sys
from collections.abc import Mapping
from pathlib import Path

from ..common.errors import MusterError
from ..common.files import write_json
from ..environments.verify_torch import TorchUnusable, verify_torch
from ..probe.facts import Gpu
from ..probe.gather import probe
from ..supervisor.allocation_checks import REPORT, NodeReport, ProofFailure

PROOF_TIMEOUT = 600  # the first import of torch from a network disk can take minutes


def allocated_gpus(devices: list[Gpu], count: int, env: Mapping[str, str]) -> list[int] | None:
    """The indices of the job's GPUs, or None if they cannot be told. Only some sites hide other jobs' GPUs."""
    words = (env.get("CUDA_VISIBLE_DEVICES") or env.get("ROCR_VISIBLE_DEVICES") or "").split(",")
    if not count or (len(devices) == count and not words[0].startswith("MIG-")):
        return [gpu["index"] for gpu in devices[:count]]
    if all(word.isdecimal() for word in words):
        return [int(word) for word in words]
    return [gpu["index"] for gpu in devices if gpu["uuid"] in words] or None


def torch_error(source: str) -> ProofFailure | None:
    """`source` is `built` for an environment of Muster's, and else the variable that names the user's own."""
    if not (python := shutil.which("python") or shutil.which("python3")):
        return None
    variable = None if source == "built" else source
    # The user's own torch may be meant for CPUs, or need a PYTHONPATH, which the proof ignores.
    try:
        verify_torch(Path(python), check_cuda=True, variable=variable)
    except TorchUnusable as error:
        if not (variable and error.fault == "cpu_build"):
            return {"message": str(error), "blames_node": error.fault == "node"}
    except MusterError as error:
        if not variable:
            return {"message": str(error), "blames_node": False}
    return None


def main(folder: Path, gpus: int, torch_source: str | None) -> None:
    facts = probe()
    devices = facts["gpus"]["devices"]
    report: NodeReport = {
        "facts": facts,
        "gpus": allocated_gpus(devices, gpus, os.environ),
        "is_finished": False,
        "torch_error": None,
    }
    if gpus and devices and torch_source:
        write_json(folder / REPORT, report)
        signal.alarm(PROOF_TIMEOUT)
        report["torch_error"] = torch_error(torch_source)
    write_json(folder / REPORT, {**report, "is_finished": True})


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), next(iter(sys.argv[3:]), None))
