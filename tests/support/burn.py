"""Plant faults in the torch that a burn-in uses."""

import json
import shutil

from .benchmarks import STANDINS


def faulty_torch(folder):
    """The variables under which torch has the faults that `plant` has written."""
    folder.mkdir(exist_ok=True)
    shutil.copy(STANDINS / "faulty_torch.py", folder / "sitecustomize.py")
    return {"PYTHONPATH": str(folder)}


def plant(home, faults):
    (home / "faults.json").write_text(json.dumps(faults))
