"""`client.py NAME=VALUE... PYTHON ARGUMENT...` acts as `env` does, but has the preload server fork the process.

RANK comes as an argument, since the supervisor takes any process with that variable for a worker.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import signal
import socket
import struct
import sys


def initial_environment() -> dict[str, str]:
    """The environment before Python's start-up changed it."""
    with open("/proc/self/environ", "rb") as source:
        entries = (os.fsdecode(entry).partition("=") for entry in source.read().split(b"\0"))
    return {name: value for name, sign, value in entries if name and sign}


def request_worker(server: socket.socket, command: list[str], environment: dict[str, str]) -> socket.socket | None:
    """Returns the connection to the worker's monitor, or None if no worker was started."""
    ours, theirs = socket.socketpair()
    with contextlib.suppress(OSError):
        with theirs:
            server.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", theirs.fileno()))])
        words = [os.fsencode(word) for word in command]
        entries = {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}
        ours.sendall(marshal.dumps((words, entries)))
        if ours.recv(1):
            return ours
    ours.close()
    return None


def main(command: list[str]) -> int:
    environment = initial_environment()
    while (assignment := command[0].partition("="))[1] and assignment[0].isidentifier():
        environment[assignment[0]] = assignment[2]
        del command[0]
    with socket.socket(fileno=int(environment.pop("MUSTER_PRELOAD_SOCKET"))) as server:
        monitor = request_worker(server, command, {**environment, "MUSTER_PRELOAD_CLIENT": str(os.getpid())})
    if monitor is None:
        os.execvpe(command[0], command, environment)
    # `pkill -f train.py` finds this process too, and its death would kill the worker before that has saved.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    code = (monitor.recv(1) or [128 + signal.SIGKILL])[0]
    if code == 128 + signal.SIGKILL and "RANK" not in environment:  # so that the supervisor logs a launcher's death
        os.kill(os.getpid(), signal.SIGKILL)
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
