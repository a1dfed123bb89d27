"""Import the modules, then fork a monitor for each client. The monitor forks the worker and reports its exit code."""

from __future__ import annotations

import contextlib
import itertools
import marshal
import os
import select
import signal
import socket
import struct
import sys
from typing import NoReturn

from . import procfs
from .client import initial_environment
from .imports import Importer
from .worker import Request, Template

# Every torch optimizer imports this on first use, which takes as long as importing torch does.
_IMPLIED = {"torch": "torch._dynamo"}


def main() -> None:
    """Returns only in a worker, when its script has ended."""
    environment = initial_environment()
    server = socket.socket(fileno=int(environment["MUSTER_PRELOAD_SOCKET"]))
    server.set_inheritable(False)
    if not procfs.is_writable():
        server.send(b"disabled this system does not let a forked process show its rank in /proc")
        return
    template = Template(environment)
    _import_modules(server, template, environment)
    template.capture()
    server.send(b"ready")
    # Slurm sends SIGTERM to every process of a job. This one exits when the supervisor and the clients have gone.
    on_sigterm = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    request = _fork_worker(_fork_monitor(server))
    signal.signal(signal.SIGTERM, signal.SIG_DFL if on_sigterm is None else on_sigterm)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    template.run(request)


def _import_modules(server: socket.socket, template: Template, environment: dict[str, str]) -> None:
    """An import cannot be undone, so the server starts again without a module that is unsafe to fork."""
    named, skipped = environment["MUSTER_PRELOAD"].split(), environment.get("MUSTER_PRELOAD_SKIP", "").split()
    importer = Importer(environment["MUSTER_PRELOAD_UNSET"].split())
    implied = (module for parent, module in _IMPLIED.items() if parent in sys.modules and module not in named)
    launcher = environment.get("MUSTER_PRELOAD_LAUNCHER")  # like an implied module, it is skipped without a warning
    for name in [launcher] if launcher else itertools.chain(named, implied):
        if name in skipped:
            continue
        try:
            problem = importer.load(name)
        except ImportError as error:
            if name in named:
                template.import_failure = name, error
                return
            problem = None
        if problem:
            if name in named:
                server.send(f"skipped {name} {problem}".encode(errors="replace"))
            server.set_inheritable(True)
            again = [sys.executable, "-m", __package__, procfs.PADDING]
            os.chdir(environment["MUSTER_WORKDIR"])
            os.execve(sys.executable, again, {**environment, "MUSTER_PRELOAD_SKIP": " ".join([*skipped, name])})
    template.variables_read = importer.variables_read


def _fork_monitor(server: socket.socket) -> socket.socket:
    """Serve clients. Returns only in a monitor, with its client's connection."""
    monitors: list[int] = []
    while True:
        ancillary = server.recvmsg(1, socket.CMSG_SPACE(struct.calcsize("i")))[1]
        if not ancillary:
            os._exit(0)
        client = socket.socket(fileno=struct.unpack("i", ancillary[0][2])[0])
        monitors = [pid for pid in monitors if _exit_code(pid) is None]
        sys.stdout.flush()
        sys.stderr.flush()
        if (pid := os.fork()) == 0:
            server.close()
            return client
        monitors.append(pid)
        client.close()


def _fork_worker(client: socket.socket) -> Request:
    """Returns only in the worker."""
    try:
        os.setsid()  # the supervisor ends every process outside the server's session when an attempt ends
        with client.makefile("rb") as source:
            words, entries = marshal.load(source)
        environment = {os.fsdecode(name): os.fsdecode(value) for name, value in entries.items()}
        request = Request([os.fsdecode(word) for word in words], environment)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until the worker no longer ignores it
        client.send(b".")
        pid = os.fork()
    except (OSError, EOFError, ValueError):
        os._exit(1)
    if pid:
        _monitor(pid, client)
    client.close()
    return request


def _monitor(worker: int, client: socket.socket) -> NoReturn:
    try:
        woken, wake = socket.socketpair()
        wake.setblocking(False)
        signal.set_wakeup_fd(wake.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while (code := _exit_code(worker)) is None:
            if client in select.select([client, woken], [], [])[0]:  # the client was killed in its worker's place
                os.kill(worker, signal.SIGKILL)
                os._exit(0)
            woken.recv(64)
        client.send(bytes([code]))
    finally:
        os._exit(0)


def _exit_code(pid: int) -> int | None:
    """A child's exit code as a shell reports it, or None while it runs."""
    with contextlib.suppress(ChildProcessError):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if not ended:
            return None
        return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    return 1
