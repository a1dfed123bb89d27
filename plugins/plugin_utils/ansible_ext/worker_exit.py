"""End one of Ansible's worker processes together with its ssh clients.

A worker leads a process group of its own, so nothing else ends its children. An ssh client that outlives it keeps its
session open, and the node never learns that the controller has gone.
"""

import functools
import multiprocessing
import os
import signal
import threading
from typing import NoReturn

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _is_worker() -> bool:
    return multiprocessing.parent_process() is not None and os.getpgrp() == os.getpid()


def end_worker(number: int = signal.SIGTERM) -> NoReturn:
    """Any thread may call this."""
    if _is_worker():
        os.killpg(os.getpid(), number)
    os._exit(1)


@functools.cache
def handle_signals() -> None:
    """Replace Ansible's handler, which restores a signal's default action before it passes the signal on.

    After Ctrl-C, Ansible sends a worker SIGINT and then SIGTERM twice. If the worker loses the CPU between those two
    steps of its handler, the second SIGTERM kills it, and its children get nothing.
    """

    def handle(number: int, frame: object) -> None:
        for each in _SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        end_worker(number)

    if not _is_worker():
        return
    for number in _SIGNALS:
        signal.signal(number, handle)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    threading.Thread(target=_await_signal, args=(reader,), daemon=True).start()


def _await_signal(reader: int) -> None:
    """Python runs handlers in the main thread, which sleeps on if the kernel gives the signal to another thread."""
    while (number := os.read(reader, 1)[0]) not in _SIGNALS:
        pass
    end_worker(number)
