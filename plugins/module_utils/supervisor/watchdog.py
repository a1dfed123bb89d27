"""The heartbeat from a supervisor's event loop to its guard, which lets the guard detect a frozen supervisor."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import time

from ..common import processes


def silence_limit(peer_timeout: float) -> float:
    """A little less than the peer time-out, so that the job has ended by then and the guard's cause is recorded."""
    return max(0.8 * peer_timeout, peer_timeout - 10)


def heartbeat_interval(peer_timeout: float) -> float:
    return min(0.5, peer_timeout / 20)


def send_heartbeat(pipe: int, peer_timeout: float) -> None:
    """Each heartbeat carries the time-out, so that the guard needs no file to learn it."""
    with contextlib.suppress(OSError):  # the job goes on without a guard
        os.write(pipe, f"{peer_timeout}\n".encode())


def watch(pipe: int) -> float | None:
    """Wait until the supervisor exits or freezes. Returns None if it exited, and the peer time-out if it froze."""
    if not (first := os.read(pipe, 4096)):
        return None
    peer_timeout = float(first.split()[0])
    interval = heartbeat_interval(peer_timeout)
    wake_up = _WakeUpTimer()
    heard, missed = time.monotonic(), 0
    while True:
        wake_up.set(2 * interval)
        if select.select([pipe], [], [], interval)[0]:
            if not os.read(pipe, 4096):
                return None
            heard, missed = time.monotonic(), 0
        elif processes.is_stopped(os.getppid()):  # Slurm has suspended the whole job
            heard, missed = time.monotonic(), 0
        else:
            missed += 1
        # After a pause of the whole machine the clock has jumped, and the supervisor needs a moment to run again.
        if missed >= 3 and time.monotonic() - heard >= silence_limit(peer_timeout):
            return peer_timeout


class _SignalEvent(ctypes.Structure):
    _fields_ = (("value", ctypes.c_void_p), ("signal", ctypes.c_int), ("rest", ctypes.c_int * 14))


class _WakeUpTimer:
    """A kernel timer that sends this process SIGCONT, so that a SIGSTOP cannot disable the guard too."""

    def __init__(self) -> None:
        self._id = ctypes.c_void_p()
        self._library: ctypes.CDLL | None = None
        signal.signal(signal.SIGCONT, lambda *_: None)  # Linux stops a timer whose signal is ignored
        with contextlib.suppress(OSError, AttributeError):
            library = ctypes.CDLL(None)
            if not hasattr(library, "timer_create"):  # before glibc 2.34
                library = ctypes.CDLL("librt.so.1")
            event = _SignalEvent(signal=signal.SIGCONT)
            if library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._id)) == 0:
                self._library = library

    def set(self, seconds: float) -> None:
        """Fire after so many seconds, and then repeatedly, unless it is set again."""
        if self._library:
            period = divmod(int(seconds * 1e9), 10**9)
            self._library.timer_settime(self._id, 0, (ctypes.c_long * 4)(*period, *period), None)
