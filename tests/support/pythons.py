"""Pythons other than the one that runs the tests."""

import os
import shutil
import subprocess
from pathlib import Path

from . import cache, missing


def python(version):
    """The path of a Python such as "3.9": the machine's own, or else conda-forge's."""
    name = f"python{version}"
    if shutil.which(name):
        env = os.environ | {"PYENV_VERSION": version}  # pyenv's shim fails for a version that is not selected
        found = subprocess.run([name, "-c", "import sys; print(sys.executable)"], env=env, capture_output=True)
        if found.returncode == 0:
            return Path(os.fsdecode(found.stdout.strip()))
    if not shutil.which("micromamba"):
        missing(f"neither {name} nor micromamba is installed")

    def install(folder):
        create = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel=conda-forge"]
        subprocess.run([*create, "--prefix", folder / "env", f"python={version}"], check=True)

    return cache.cached("python", version, install) / "env/bin" / name
