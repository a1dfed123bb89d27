"""Run the burn-in on this node: a worker on each GPU at once, then copies between the GPUs.

A worker that dies or hangs drops out, and the others carry on. All stop when the controller does.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import socket
import time
from collections.abc import Sequence

from ..common.errors import MusterError
from .burn_sensors import BurnSensors
from .rounds import HEARTBEAT, STOP
from .runner import TestRunner

# The labels of the results. A worker's label is its device, such as "cuda:0".
PEERS, SENSORS = "peers", "sensors"
POLL_INTERVAL = 0.05
MAX_SAMPLE_INTERVAL, MIN_SAMPLES = 5, 20


class _Heartbeat:
    """Watches the file that the controller touches. The node's own clock times it, since the file may be on NFS."""

    def __init__(self, runner: TestRunner) -> None:
        self._folder, self._timeout = runner.round_folder, runner.config["burn"]["heartbeat_timeout"]
        self._seen: int | None = None
        self._deadline = time.monotonic() + runner.connect_timeout  # the controller is still starting other nodes

    async def wait_for_first(self) -> None:
        while self._seen is None:
            await self.pause()

    async def pause(self) -> None:
        """Sleep briefly, and raise if the controller has gone."""
        await asyncio.sleep(POLL_INTERVAL)
        with contextlib.suppress(FileNotFoundError):
            if (touched := (self._folder / HEARTBEAT).stat().st_mtime_ns) != self._seen:
                self._seen, self._deadline = touched, time.monotonic() + self._timeout
        if (self._folder / STOP).exists():
            raise MusterError("the burn-in was interrupted")
        if time.monotonic() > self._deadline:
            raise MusterError("the burn-in stopped early, since the controller had lost contact with the node")


class _Worker:
    """A process of burn.py. Before each phase it sends a byte, and waits for one."""

    def __init__(self, runner: TestRunner, label: str, arguments: Sequence[str]) -> None:
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(False)
        argv = [runner.config["python"], "-u", str(runner.folder / "burn.py"), *arguments]
        with theirs:
            env = {"MUSTER_BURN_CHANNEL": str(theirs.fileno()), "OMP_NUM_THREADS": "1"}
            self.program = runner.start(label, argv, env, pass_fds=[theirs.fileno()])
        self._is_waiting = False
        self.timed_out = False

    def is_busy(self) -> bool:
        with contextlib.suppress(OSError):
            self._is_waiting |= bool(self._channel.recv(1))
        return not (self._is_waiting or self.timed_out) and self.program.process.poll() is None

    def resume(self) -> None:
        self._is_waiting = False
        with contextlib.suppress(OSError):  # it has died
            self._channel.send(b".")

    def kill(self) -> None:
        self.program.process.kill()  # without waiting, since a process that is stuck in the driver survives
        self._channel.close()


async def run_burn(runner: TestRunner) -> None:
    config, heartbeat = runner.config, _Heartbeat(runner)
    seconds, timeout = config["burn"]["seconds"], config["timeout"]
    workers: list[_Worker] = []

    async def finish_phase(some: Sequence[_Worker], limit: float) -> None:
        deadline = time.monotonic() + limit
        while (busy := [worker for worker in some if worker.is_busy()]) and time.monotonic() < deadline:
            await heartbeat.pause()
        for worker in busy:
            worker.timed_out = True
            worker.kill()

    await heartbeat.wait_for_first()
    (runner.folder / "burn.py").write_text(config["burn"]["script"])
    sensors = await asyncio.to_thread(BurnSensors) if config["gpus"] else None
    try:
        for device in [f"cuda:{index}" for index in range(config["gpus"])] or ["cpu"]:
            workers.append(_Worker(runner, device, ["load", device, str(seconds)]))
        await finish_phase(workers, timeout)
        for worker in workers:  # host copies take turns, since GPUs share PCIe switches and the host's memory
            worker.resume()
            await finish_phase([worker], timeout)
        for worker in workers:
            worker.resume()
        sampling = asyncio.ensure_future(_sample_load(sensors, seconds))
        try:
            await finish_phase(workers, seconds + timeout)
        finally:
            sampling.cancel()
        # One process does all pairs, after the others have ended: a GPU in exclusive mode admits only one.
        if len(survivors := [worker.program.label for worker in workers if worker.program.process.poll() == 0]) > 1:
            workers.append(_Worker(runner, PEERS, [PEERS, *survivors]))
            await finish_phase(workers[-1:], timeout)
    finally:
        for worker in workers:
            runner.results.append({**worker.program.result(False), "timed_out": worker.timed_out})
            worker.kill()
        if sensors:
            runner.add_output(SENSORS, json.dumps(await asyncio.to_thread(sensors.finish)))


async def _sample_load(sensors: BurnSensors | None, seconds: float) -> None:
    interval, end = min(MAX_SAMPLE_INTERVAL, seconds / MIN_SAMPLES), time.monotonic() + seconds
    while sensors and time.monotonic() + interval < end:
        await asyncio.sleep(interval)
        await asyncio.to_thread(sensors.sample)
