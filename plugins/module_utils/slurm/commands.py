"""Run Slurm's commands, such as sbatch and squeue."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from ..common.errors import MusterError

TIMEOUT = 50

# Defaults in a user's profile, which would hide our job.
_FILTERS = ("SQUEUE_", "SINFO_", "SCANCEL_", "SACCT_")


def slurm(*argv: str, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    env = os.environ if env is None else env
    env = {name: value for name, value in env.items() if not name.startswith(_FILTERS)}
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=TIMEOUT,
            cwd=cwd,
            env=env,
            check=False,
        )
    except FileNotFoundError:
        raise MusterError(
            f"{argv[0]} is not on the PATH here. launch_backend slurm needs a Slurm login node. If Slurm comes from "
            "`module load`, put that line in your profile there, such as ~/.bash_profile."
        ) from None
    except subprocess.TimeoutExpired:
        raise MusterError(
            f"{argv[0]} did not answer within {TIMEOUT} s. Ask whether Slurm's controller is up."
        ) from None
    if done.returncode:
        raise MusterError(" ".join(done.stderr.split()) or f"{argv[0]} ended with exit code {done.returncode}.")
    return done.stdout
