"""An environment whose torch is built for a release of CUDA, and fails as the file `cuda-error-<node>` in it says."""

import sysconfig
import venv
from pathlib import Path

TORCH = """
import os, pathlib, sys, types

def init():
    error = pathlib.Path(sys.prefix, "cuda-error-" + os.environ.get("SLURMD_NODENAME", ""))
    if error.exists():
        raise RuntimeError(error.read_text())

__version__ = "2.13.0"
version = types.SimpleNamespace(cuda={cuda!r})
cuda = types.SimpleNamespace(init=init, device_count=lambda: 0)
"""


def environment(folder, cuda="13.0"):
    venv.create(folder, symlinks=True)
    Path(sysconfig.get_path("purelib", vars={"base": folder}), "torch.py").write_text(TORCH.format(cuda=cuda))
    return folder
