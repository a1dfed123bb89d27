"""Gather one node's metrics while its workers run, and send them to node 0."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.run_model import SupervisorSpec
from ..diagnosis.transport import Transport
from ..rpc.protocol import Message
from ..runs import metrics
from .forms import loss_name
from .reader import MetricsReader, Reading
from .rows import Row, RowMerger

if TYPE_CHECKING:
    from .hardware import GpuSampler, IdleTimer, XidWatcher
    from .ports import PortSampler

READ_INTERVAL, YOUNG_READS = 3, 30  # a young attempt is read every second
# Node 0 gets at most so many messages a second from all nodes, with readings and with samples.
READINGS_RATE, SAMPLES_RATE = 20, 4
SINGLE_READINGS = 2000  # after so many, a run sends one reading for each READ_INTERVAL
# Samples begin after FIRST_SAMPLE seconds, and the pause doubles until it is SAMPLE_INTERVAL.
FIRST_SAMPLE, SAMPLE_INTERVAL = 1, 15
SAMPLING_SHARE, MAX_PAUSE = 0.02, 60  # a slow nvidia-smi is called less often, to take only this share of the time
XID_INTERVAL = 60
FINAL_TIMEOUT = 2
RDMA_DEVICES = Path("/sys/class/infiniband")


class MetricsAgent:
    """No method raises. A fault becomes a warning."""

    def __init__(
        self, spec: SupervisorSpec, folder: Path, tell: Callable[[Message], object], transport: Callable[[], Transport]
    ) -> None:
        self._spec, self._folder, self._tell, self._transport = spec, folder, tell, transport
        self._patterns = spec["limits"]["metrics"]
        self._reader: MetricsReader | None = None
        self._tasks: list[asyncio.Future[None]] = []
        self._attempt = 0
        self._has_rank_0 = False
        self._unsent: list[Reading] = []
        self._single_readings_left = SINGLE_READINGS
        self._library_stamp = 0  # when the training library's file was last written
        self._library_has_loss = False
        self._has_trained = False
        self._samples: RowMerger | None = None
        self._gpus: GpuSampler | None = None
        self._idle: IdleTimer | None = None
        self._ports: PortSampler | None = None
        self._xids: XidWatcher | None = None
        self._notes: list[str] = []
        self._warned: dict[str, str] = {}

    def feed(self, data: bytes, source: int) -> None:
        """Take whole lines of the job's output. May be called from any one thread."""
        if reader := self._reader:
            reader.feed(data, source)

    def begin_attempt(self, attempt: int, node_rank: int) -> None:
        self._attempt, self._has_rank_0 = attempt, node_rank == 0
        self._gpus = None
        with self._errors_as_warnings():
            self._reader = None if self._patterns == [] else MetricsReader(self._patterns or [])
        self._tasks = [asyncio.ensure_future(self._keep_reading())]
        if self._spec["limits"]["watch"]:
            self._tasks.append(asyncio.ensure_future(self._keep_sampling()))

    async def end_attempt(self, failed: bool) -> None:
        for task in self._tasks:
            task.cancel()
        with self._errors_as_warnings(), contextlib.suppress(asyncio.TimeoutError):
            try:
                await asyncio.wait_for(self._read(), FINAL_TIMEOUT)
                if failed and self._ports:  # a link or a GPU may be the reason
                    await asyncio.wait_for(asyncio.to_thread(self._last_look), FINAL_TIMEOUT)
            finally:
                self._check_gpudirect()
                self._send_readings()
                self._send_samples()
        self._reader = None

    async def _keep_reading(self) -> None:
        interval, sent = len(self._spec["run"]["nodes"]) / READINGS_RATE, -math.inf
        with self._errors_as_warnings():
            for count in itertools.count():
                await asyncio.sleep(1 if count < YOUNG_READS else READ_INTERVAL)
                await self._read()
                if self._has_trained:  # by then NCCL has made all its connections
                    self._check_gpudirect()
                if self._unsent and time.monotonic() - sent >= interval:
                    sent = time.monotonic()
                    self._send_readings()

    async def _read(self) -> None:
        if self._has_rank_0 and (reported := await asyncio.to_thread(self._read_library)):
            self._library_has_loss |= "loss" in reported.values
            self._keep([reported])
        if self._reader:
            printed = self._reader.take()
            self._keep([] if self._library_has_loss else printed)
            if self._reader.dropped_patterns:
                self._patterns = None
                self._warn("patterns", "launch_metrics took too long on a line, so only the common forms are read.")

    def _read_library(self) -> Reading | None:
        try:
            stamp = (self._folder / metrics.FILE).stat().st_mtime_ns
        except OSError:
            return None
        if stamp == self._library_stamp or not (found := metrics.read(self._folder, with_nan=True)):
            return None
        self._library_stamp, values = stamp, found["values"]
        common = {name: value for own, value in values.items() if (name := loss_name(own))}
        age = min(max(0, time.time() - stamp / 1e9), READ_INTERVAL)  # a file server has its own clock
        return Reading(time.monotonic() - age, found["step"], {**common, **values})

    def _keep(self, readings: list[Reading]) -> None:
        self._has_trained |= bool(readings)
        if len(readings) > max(1, self._single_readings_left):
            values = {name: value for reading in readings for name, value in reading.values.items()}
            first = [readings[0]] if readings[0].time < readings[-1].time - 2 * READ_INTERVAL else []
            readings = [*first, Reading(readings[-1].time, readings[-1].step, values)]
        self._single_readings_left -= len(readings)
        self._unsent += readings

    def _send_readings(self) -> None:
        """Times travel as ages, since the nodes' clocks may differ."""
        now, readings, self._unsent = time.monotonic(), self._unsent, []
        if readings:
            self._send(readings=[[round(now - each.time, 3), each.step, each.values] for each in readings])

    def _check_gpudirect(self) -> None:
        found = self._transport()
        if self._spec["run"]["on_gpus"] and found["transport"] in ("ib", "roce") and found["gpudirect"] is False:
            self._warn(
                "gpudirect",
                "NCCL uses RDMA without GPUDirect, so its traffic is copied through the host's memory. "
                "Load nvidia-peermem, or use the open kernel driver, and check NCCL_NET_GDR_LEVEL.",
            )

    async def _keep_sampling(self) -> None:
        interval = len(self._spec["run"]["nodes"]) / SAMPLES_RATE
        pause: float = FIRST_SAMPLE
        sent, checked_xids = -math.inf, time.monotonic()
        with self._errors_as_warnings():
            if not await asyncio.to_thread(self._prepare_sampling):
                return
            while True:
                await asyncio.sleep(pause)
                began, notes = time.monotonic(), len(self._notes)
                if row := await asyncio.to_thread(self._sample):
                    self._samples = self._samples or RowMerger()
                    self._samples.add(row)
                if self._idle and (gpu := self._idle.expired(row, began)) is not None:
                    self._tell({"event": "gpu_idle", "attempt": self._attempt, "gpu": gpu})
                affordable = min((time.monotonic() - began) / SAMPLING_SHARE, MAX_PAUSE)
                pause = max(min(2 * pause, SAMPLE_INTERVAL), affordable)
                if self._xids and (pause < SAMPLE_INTERVAL or began - checked_xids >= XID_INTERVAL):
                    checked_xids = began
                    await asyncio.to_thread(self._xids.check)
                self._collect_findings()
                if began - sent >= interval or len(self._notes) > notes:
                    sent = began
                    self._send_samples()

    def _prepare_sampling(self) -> bool:
        """Returns whether there is anything to sample."""
        on_gpus = self._spec["run"]["on_gpus"]
        if not (on_gpus or RDMA_DEVICES.exists()):
            return False
        from .hardware import GpuSampler, IdleTimer, XidWatcher  # here, to keep them off the path of a launch
        from .ports import PortSampler

        if on_gpus and not self._xids:
            self._xids = XidWatcher()
            self._xids.check()
        self._gpus = GpuSampler(self._spec["workers"]) if on_gpus else None
        if seconds := self._spec["limits"].get("idle_timeout"):
            self._idle = IdleTimer(self._spec["limits"]["idle_percent"], seconds, self._spec["gpus"])
        self._ports = self._ports or PortSampler(RDMA_DEVICES)
        return on_gpus or self._ports.has_ports

    def _sample(self) -> Row:
        samplers = [sampler for sampler in (self._ports, self._gpus) if sampler]
        return {key: value for sampler in samplers for key, value in sampler.sample(time.monotonic()).items()}

    def _last_look(self) -> None:
        if self._ports:
            self._ports.sample(time.monotonic())
        if self._xids:
            self._xids.check()

    def _collect_findings(self) -> None:
        self._notes = [note for sampler in (self._gpus, self._ports) if sampler for note in sampler.notes]
        for source in (self._gpus, self._ports, self._xids):
            for topic, text in list(source.warnings.items()) if source else ():
                self._warn(topic, text)

    def _send_samples(self) -> None:
        self._collect_findings()
        samples, self._samples = self._samples, None
        if samples:
            self._send(sample=samples.result(), notes=self._notes)

    def _warn(self, topic: str, text: str) -> None:
        if self._warned.get(topic) != text:
            self._warned[topic] = text
            self._send(warning=[topic, text])

    def _send(self, **content: Any) -> None:
        self._tell({"event": "metrics", "attempt": self._attempt, **content})

    @contextlib.contextmanager
    def _errors_as_warnings(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn("fault", f"Muster could not read the job's metrics: {error!r}. The job is not affected.")
