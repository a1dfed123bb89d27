"""Find or install Pythons other than the one that runs the tests."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import rattler

from . import cache


def python(version):
    """Return the path of a Python such as "3.9": the machine's own, or else conda-forge's."""
    name = f"python{version}"
    if shutil.which(name):
        env = os.environ | {"PYENV_VERSION": version}  # pyenv's shim fails for a version that is not selected
        found = subprocess.run([name, "-c", "import sys; print(sys.executable)"], env=env, capture_output=True)
        if found.returncode == 0:
            return Path(os.fsdecode(found.stdout.strip()))
    return cache.cached("python", version, lambda folder: asyncio.run(_install(version, folder))) / "env/bin" / name


async def _install(version, folder):
    packages = await rattler.solve(
        ["conda-forge"],
        [f"python {version}.*"],
        gateway=rattler.Gateway(cache_dir=folder / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(packages, folder / "env", cache_dir=folder / "packages", show_progress=False)
