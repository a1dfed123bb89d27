"""Find the installed RDMA tools and the versions of libraries."""

from __future__ import annotations

import functools
import os
import re
import shutil

from ..programs import Program
from .facts import Software

TOOLS = ("ibstat", "ibv_devinfo", "ibhosts", "ib_write_bw")


def find(name: str) -> str | None:
    """Find a program, also in sbin, which Debian leaves off the PATH of ordinary users."""
    return shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")


def start(name: str, *arguments: str, timeout: float) -> Program:
    return Program([find(name) or name, *arguments], timeout)


def library_version(name: str, timeout: float) -> str | None:
    """Read a library's version from its file name. Loading libcuda could hang on a broken driver."""
    listed = re.search(rf"^\s*{re.escape(name)} .*=> (.+)$", _loader_cache(timeout), re.MULTILINE)
    version = re.search(r"\.so\.(\d+(\.\d+)+)$", os.path.realpath(listed[1])) if listed else None
    return version[1] if version else None


@functools.cache
def _loader_cache(timeout: float) -> str:
    return start("ldconfig", "-p", timeout=timeout).result()[1]


def rdma_software(timeout: float) -> Software:
    return {"stack": _stack(timeout), "missing_tools": [tool for tool in TOOLS if not find(tool)]}


def _stack(timeout: float) -> str | None:
    succeeded, output = start("ofed_info", "-s", timeout=timeout).result()
    if succeeded and output.strip():
        return output.split()[0].rstrip(":")
    # rdma-core appends its own version to the library's: 1.14.44.0 is release 44.0.
    release = (library_version("libibverbs.so.1", timeout) or "").split(".")[2:]
    return f"rdma-core {'.'.join(release)}" if release else None


def one_line(output: str) -> str:
    """Shorten a program's output for a message."""
    return " ".join(output.split())[:200] or "it printed nothing"
