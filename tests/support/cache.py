"""Things that take long to fetch, kept under the checkout's .cache/ from one test run to the next."""

import fcntl
import hashlib
import shutil
import subprocess
import sys

from . import ROOT

TORCH = ("torch==2.13.0", "numpy")


def cached(name, inputs, build):
    """The folder that `build(folder)` fills, once for each value of `inputs`, however many processes ask."""
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
    folder = ROOT / ".cache" / f"{name}-{digest}"
    folder.parent.mkdir(exist_ok=True)
    done = folder / ".done"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            done.touch()
    return folder


def wheelhouse(*requirements):
    """A folder with wheels of these requirements and of all that they need, for hosts that reach no index."""

    def download(folder):
        _pip("download", "--only-binary=:all:", "--dest", folder, *requirements)

    return cached("wheels", (sorted(requirements), sys.version), download)


def torch_env():
    """A virtual environment with torch and numpy, byte-compiled."""

    def install(folder):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        _pip("--python", folder / "bin/python", "install", *TORCH)

    return cached("torch", (TORCH, sys.version, ROOT), install)


def torch_env_with(*requirements):
    """A virtual environment with these requirements. It borrows torch from `torch_env`, to spare a second copy."""
    (borrowed,) = torch_env().glob("lib/*/site-packages")

    def install(folder):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        (next(folder.glob("lib/*/site-packages")) / "torch_env.pth").write_text(str(borrowed))
        _pip("--python", folder / "bin/python", "install", *requirements)

    return cached("torch-with", (sorted(requirements), borrowed), install)


def galaxy_env():
    """A virtual environment with galaxy-importer, ansible-builder and ansible-test."""
    lock = ROOT / "requirements-galaxy.lock"

    def install(folder):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        _pip("--python", folder / "bin/python", "install", "--requirement", lock)

    return cached("galaxy", (lock.read_text(), sys.version, ROOT), install)


def _pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)
