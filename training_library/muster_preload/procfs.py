"""Make /proc show a forked worker's own command line and variables, for the supervisor, `ps` and `pkill`.

/proc reads both from the memory in which the process received them. preload.sh pads that memory for us to overwrite.
"""

from __future__ import annotations

import os

PADDING = " " * 1024
_PADDING_VARIABLE = b"MUSTER_PRELOAD_PADDING="


def is_writable() -> bool:
    try:
        address, size = _variable_padding()
        _write(address, _PADDING_VARIABLE.ljust(size))
    except (OSError, ValueError, IndexError):
        return False
    return True


def show(command: list[str], variables: dict[str, str]) -> None:
    """What does not fit is cut off, so the variables that matter most must come first."""
    start, end, __ = _addresses()
    _write(start, _fit(command, end - start))
    address, size = _variable_padding()
    _write(address, _fit([f"{name}={value}" for name, value in variables.items()], size))


def _addresses() -> list[int]:
    """Where the arguments start and end, and where the environment starts."""
    with open("/proc/self/stat", "rb") as source:
        return [int(field) for field in source.read().rpartition(b") ")[2].split()[45:48]]


def _variable_padding() -> tuple[int, int]:
    with open("/proc/self/environ", "rb") as source:
        environment = source.read()
    offset = environment.index(_PADDING_VARIABLE)
    if not (start := _addresses()[2]):
        raise ValueError("the kernel does not give the address")
    return start + offset, environment.index(b"\0", offset) - offset


def _fit(strings: list[str], size: int) -> bytes:
    return b"\0".join(map(os.fsencode, strings))[: size - 1].ljust(size, b"\0")


def _write(address: int, data: bytes) -> None:
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        os.pwrite(memory.fileno(), data, address)
