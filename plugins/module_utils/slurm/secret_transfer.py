"""Get secrets into a job without letting Slurm store them.

Slurm saves a job's environment on its controller's disk. So that holds only the secrets' XOR with random bytes, and
those lie in the run's folder until the job can no longer be requeued. Either half alone says nothing but
the length.
"""

from __future__ import annotations

import json
import os
from pathlib import Path

from ..common.files import replacing

VARIABLE = "MUSTER_SEALED"
PAD = "pad"


def seal(secrets: dict[str, str], folder: Path) -> dict[str, str]:
    """Returns what to add to sbatch's environment."""
    if not secrets:
        return {}
    plain = json.dumps(secrets).encode()
    pad = os.urandom(len(plain))
    with replacing(folder / PAD, 0o600) as out:
        out.write(pad)
    return {VARIABLE: _xor(plain, pad).hex()}


def unseal(folder: Path, keep: bool) -> dict[str, str]:
    if VARIABLE not in os.environ:
        return {}
    pad = (folder / PAD).read_bytes()
    if not keep:
        (folder / PAD).unlink()
    return json.loads(_xor(bytes.fromhex(os.environ[VARIABLE]), pad))


def _xor(first: bytes, second: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(first, second))
