"""Run diagnostic programs with a timeout, since they often hang on faulty nodes."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time


class Program:
    """A subprocess that starts on construction, so that several can run in parallel."""

    def __init__(self, command: list[str], timeout: float) -> None:
        self._name = os.path.basename(command[0])
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._process: subprocess.Popen[str] | OSError
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            self._process = error

    def result(self) -> tuple[bool, str]:
        """Wait for the program. Return whether it succeeded, and its output or the reason for the failure."""
        process = self._process
        if isinstance(process, OSError):
            return False, f"{self._name} could not be run: {process.strerror}"
        try:
            output, __ = process.communicate(timeout=max(self._deadline - time.monotonic(), 0.1))
        except subprocess.TimeoutExpired:
            # Do not wait for it: a process that is stuck in a driver survives SIGKILL.
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            return False, f"{self._name} did not answer within {self._timeout:g} s"
        if process.returncode and not output.strip():
            return False, f"{self._name} exited with {process.returncode}"
        return process.returncode == 0, output
