"""Every molecule scenario passes, in real containers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, missing, require

SCENARIOS = sorted(file.parent.name for file in ROOT.glob("molecule/*/molecule.yml"))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(scenario):
    if os.geteuid():
        missing("molecule/isolated needs root; with a podman of your own, run `molecule test --all`")
    require("podman", "crun", "catatonit", "mmdebstrap")
    result = subprocess.run(
        # Molecule finds this configuration by itself only in a git checkout.
        [ROOT / "molecule/isolated", "molecule", "-c", ".config/molecule/config.yml", "test", "-s", scenario],
        cwd=ROOT,
        env=os.environ
        | {"NO_COLOR": "1", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    assert " passed in " in result.stdout, "molecule succeeds when it finds no testinfra tests, too"
