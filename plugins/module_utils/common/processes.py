"""Read processes from /proc, and signal them."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .run_model import Identity

# A process stuck in a driver survives SIGKILL. We wait this long for it, and then report it.
KILL_TIMEOUT = 30


class Process(NamedTuple):
    pid: int
    parent: int
    started: int
    ended: bool  # not yet collected by its parent
    status: int  # as from waitpid, once it has ended


def read(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as source:
            fields = source.read().rpartition(b") ")[2].split()
    except OSError:
        return None
    if len(fields) < 50:
        return None
    # The first thread of a dying process reads as a zombie while the others still hold the GPU.
    ended = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
    return Process(pid, int(fields[1]), int(fields[19]), ended, int(fields[49]))


def all_processes() -> list[Process]:
    return [process for name in os.listdir("/proc") if name.isdigit() and (process := read(int(name)))]


def descendants(roots: Iterable[int], processes: list[Process] | None = None) -> list[Process]:
    """The living descendants of `roots`, parents before their children."""
    children: dict[int, list[Process]] = {}
    for process in all_processes() if processes is None else processes:
        children.setdefault(process.parent, []).append(process)
    found = [child for root in roots for child in children.pop(root, [])]
    for process in found:
        found.extend(children.pop(process.pid, []))
    return [process for process in found if not process.ended]


def variable(pid: int, name: str) -> str | None:
    """A variable of the environment with which the process started."""
    try:
        with open(f"/proc/{pid}/environ", "rb") as source:
            __, found, rest = (b"\0" + source.read()).partition(f"\0{name}=".encode())
    except OSError:
        return None
    return os.fsdecode(rest.partition(b"\0")[0]) if found else None


def open_files(pid: int) -> dict[str, str]:
    """Paths by descriptor number."""
    files = {}
    with contextlib.suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                files[number] = os.readlink(f"/proc/{pid}/fd/{number}")
    return files


def is_alive(process: Process) -> bool:
    now = read(process.pid)
    return now is not None and now.started == process.started and not now.ended


def is_stopped(pid: int) -> bool:
    """Whether a signal such as SIGSTOP has paused the process."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as source:
            return source.read().rpartition(b") ")[2].startswith(b"T")
    except OSError:
        return False


def send(processes: Iterable[Process], *signals: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if is_alive(process):
                for number in signals:
                    os.kill(process.pid, number)


def terminate(find: Callable[[], list[Process]], grace: float) -> list[Process]:
    """SIGTERM, then SIGKILL until `find` finds nothing. Returns those that cannot be killed."""
    if grace:
        send(find(), signal.SIGTERM, signal.SIGCONT)
    deadline = time.monotonic() + grace
    while (left := find()) and time.monotonic() < deadline + KILL_TIMEOUT:
        if time.monotonic() >= deadline:
            send(left, signal.SIGKILL)
        time.sleep(0.02)
    return left


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as source:
        return source.read().strip()


def memory_kills() -> int | None:
    """How many processes the kernel has ended for lack of memory since the boot, in any cgroup."""
    with contextlib.suppress(OSError), open("/proc/vmstat") as source:
        return next((int(line.split()[1]) for line in source if line.startswith("oom_kill ")), None)
    return None


def identify(pid: int) -> Identity:
    process = read(pid)
    return {"boot": boot_id(), "pid": pid, "started": process.started if process else -1}


def find(identity: Identity) -> Process | None:
    """The identified process, if it still runs. Another one with the same id does not count."""
    process = read(identity["pid"])
    same = process is not None and process.started == identity["started"] and identity["boot"] == boot_id()
    return process if process and same and not process.ended else None


def exit_code(status: int) -> int:
    """A wait status as a shell reports it."""
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies, so that none can leave our tree."""
    import ctypes  # slow to import, and only supervisors need it

    set_child_subreaper = 36
    ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0)
