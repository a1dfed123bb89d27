"""Slurm's own programs."""

from __future__ import annotations

import subprocess
from typing import Any

from ..errors import Refusal

TIMEOUT = 50


def slurm(*argv: str, **options: Any) -> str:
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=TIMEOUT, **options
        )
    except FileNotFoundError:
        raise Refusal(f"{argv[0]} is not on the PATH here. launch_backend slurm needs a Slurm login node.") from None
    except subprocess.TimeoutExpired:
        raise Refusal(f"{argv[0]} did not answer within {TIMEOUT} s. Ask whether Slurm's controller is up.") from None
    if done.returncode:
        raise Refusal(" ".join(done.stderr.split()) or f"{argv[0]} ended with exit code {done.returncode}.")
    return done.stdout
