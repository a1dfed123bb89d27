"""Import a module, and find out whether workers that are forked afterwards would differ from fresh ones."""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import os
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# The CUDA and ROCm runtimes open these when they initialise. NVML, which is safe to fork, does not.
_GPU_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd")
# jemalloc, which pyarrow uses, works without its background thread in a forked process.
_HARMLESS_THREADS = ("jemalloc_bg_thd",)
# With this, torch.cuda.is_available() asks NVML and leaves CUDA alone. Many libraries call it on import.
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


class Importer:
    def __init__(self, worker_variables: list[str]) -> None:
        self._worker_variables = worker_variables
        self._descriptors = set(_open_files())
        self._arguments_read = False
        self.variables_read: set[str] = set()

    def load(self, name: str) -> str | None:
        """Returns why the module cannot be preloaded, or None. Raises ImportError if a worker would too."""
        try:
            with self._recording_reads():
                importlib.import_module(name)
        except BaseException as error:
            if isinstance(error, ImportError) and not self._worker_input():
                raise
            return self._worker_input() or f"raised {type(error).__name__} ({str(error)[:200]})"
        return self._worker_input() or _gpu_use() or _threads() or self._shared_file()

    @contextlib.contextmanager
    def _recording_reads(self) -> Iterator[None]:
        importer, environ_class, argv = self, type(os.environ), sys.argv

        class Environment(environ_class):  # type: ignore[valid-type, misc]
            def __getitem__(self, name: str) -> str:
                importer.variables_read.add(name)
                return super().__getitem__(name)

        class Arguments(list):  # type: ignore[type-arg]
            def __getitem__(self, index: Any) -> Any:
                importer._arguments_read |= index != 0
                return super().__getitem__(index)

            def __iter__(self) -> Iterator[str]:
                importer._arguments_read = True
                return super().__iter__()

            def __contains__(self, word: object) -> bool:
                return word in list(self)

            def __len__(self) -> int:
                importer._arguments_read = True
                return super().__len__()

        nvml_check_was_set = _NVML_CHECK in os.environ
        os.environ.setdefault(_NVML_CHECK, "1")
        os.environ.__class__ = Environment
        sys.argv = argv if type(argv) is not list else Arguments(argv)
        try:
            yield
        finally:
            os.environ.__class__ = environ_class
            if not nvml_check_was_set:
                os.environ.pop(_NVML_CHECK, None)

    def _worker_input(self) -> str | None:
        for name in self._worker_variables:
            if name in self.variables_read:
                return f"reads {name}"
        return "reads the script's arguments" if self._arguments_read else None

    def _shared_file(self) -> str | None:
        """Forked workers would share a socket's data, and a file's position unless they only append."""
        for descriptor, path in _open_files().items():
            if descriptor not in self._descriptors:
                mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
                if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode) or (stat.S_ISREG(mode) and not flags & os.O_APPEND):
                    return f"leaves {path} open"
        return None


def _open_files() -> dict[int, str]:
    files = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            files[int(number)] = os.readlink(f"/proc/self/fd/{number}")
    return files


def _gpu_use() -> str | None:
    cuda = sys.modules.get("torch.cuda")
    used = (cuda and cuda.is_initialized()) or any(path in _GPU_DEVICES for path in _open_files().values())
    return "initialises CUDA" if used else None


def _threads() -> str | None:
    # A pool that supports fork, such as OpenBLAS's, stops its threads when the process forks.
    if (child := os.fork()) == 0:
        os._exit(0)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(child, 0)
    for __ in range(20):  # a thread that was joined stays in /proc for a moment
        with contextlib.suppress(OSError):
            names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
            if sum(name not in _HARMLESS_THREADS for name in names) == 1:
                return None
        time.sleep(0.02)
    return "starts threads"
