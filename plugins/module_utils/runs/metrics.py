"""Read the newest metrics that a job has reported through the training library."""

from __future__ import annotations

import json
import math
from pathlib import Path

from ..common.run_model import Metrics

FILE = "metrics.json"
MAX_BYTES = 65536


def read(folder: Path) -> Metrics | None:
    """The job wrote the file, so every value is validated."""
    try:
        with open(folder / FILE, "rb") as source:
            found = json.loads(source.read(MAX_BYTES))
        values = {name: value for name, value in found["values"].items() if math.isfinite(value)}
        return {"step": None if found["step"] is None else int(found["step"]), "values": values}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError):
        return None
