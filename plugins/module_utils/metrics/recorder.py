"""Combine the nodes' metrics on node 0: keep their history, the newest values and the goodput, and warn."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..common.run_model import Metrics, RunState, SaveSummary, Summary, SupervisorSpec
from ..rpc.protocol import Message
from ..runs.metrics import HISTORY_FILE
from .goodput import AttemptPhases, GoodputTracker
from .history import HistoryWriter
from .rows import MAX_NAMES, Row, RowMerger, rounded
from .sources import SILENT_SECONDS, SourceChooser

MAX_WAITING_ROWS = 5000  # while the disk does not answer
CLOSE_TIMEOUT = 2
NAN_READINGS = 3  # in a row, before a warning
LATENESS_INTERVAL, RANKS_PER_SECOND = 5, 100  # a row of lateness covers at least so long, and longer with many ranks
IDLE_UPDATE_INTERVAL = 15  # the goodput changes even while the job prints nothing
# Each update writes node 0's state, which grows with the nodes. A young run is updated every second.
UPDATE_INTERVAL, YOUNG_UPDATES, NODES_PER_SECOND = 5, 30, 20
MAX_WARNING_TOPICS = 12


class MetricsRecorder:
    """No method raises. A fault becomes a warning."""

    def __init__(
        self, spec: SupervisorSpec, folder: Path, warn: Callable[[str, str], None], update: Callable[..., None]
    ) -> None:
        run = spec["run"]
        self._warn, self._update = warn, update
        self._follows_saves = bool(run["checkpoint_dir"])
        self._least_interval = len(run["nodes"]) / NODES_PER_SECOND
        self._epoch = time.time() - time.monotonic()  # so that a step of the wall clock does not bend the history
        self._is_closing = False
        self._history = HistoryWriter(folder / HISTORY_FILE, run["id"], lambda: self._is_closing)
        self._writer = ThreadPoolExecutor(1)
        self._writing: asyncio.Future[None] | None = None
        self._rows: deque[Row] = deque(maxlen=MAX_WAITING_ROWS)
        self._goodput = GoodputTracker()
        self._task: asyncio.Future[None] | None = None
        self._attempt = 0
        self._node_ranks: dict[str, int] = {}
        self._sources = SourceChooser()
        self._newest: Metrics = {"step": None, "values": {}}
        self._has_news = False
        self._nan_count, self._nan_since = 0, ""
        self._saves: deque[tuple[str, float]] = deque(maxlen=8)
        self._unproven: str | None = None
        self._lateness: RowMerger | None = None
        self._lateness_stored = -math.inf
        self._notes: dict[str, list[str]] = {}
        self._node_warnings: dict[str, dict[str, str]] = {}  # by topic and node
        self._attempt_rows: dict[int, Row] = {}  # as last stored

    async def resume(self, summary: Summary) -> None:
        """Go on with the history and the goodput that an earlier allocation of the run left."""
        with self._errors_as_warnings():
            self._attempt, self._newest = summary["attempts"], summary["metrics"] or self._newest
            if save := summary["newest_save"]:
                self._saves.append((save["name"], save["time"]))
                self._goodput.note_save(save["name"], save["time"])
            rows = await asyncio.get_running_loop().run_in_executor(self._writer, self._history.resume)
            attempts = {row["attempt"]: row for row in rows if row["kind"] == "attempt"}
            steps: dict[int, list[tuple[float, int]]] = {number: [] for number in attempts}
            last_heard: dict[int, float] = {}
            for row in rows:
                last_heard[row["attempt"]] = max(row["time"], last_heard.get(row["attempt"], 0))
                if row["kind"] == "save":
                    self._goodput.note_save(row["name"], row["time"])
                elif row["kind"] == "progress" and row["step"] is not None:
                    steps.setdefault(row["attempt"], []).append((row["time"], row["step"]))
            measured = bool(summary["goodput"] and summary["goodput"]["measured"])
            for number in range(min(attempts, default=self._attempt + 1), self._attempt + 1):
                row = attempts.get(number, {"time": rows[-1]["time"]})  # its node may have died before it wrote one
                until = last_heard.get(number, row["time"])  # for the phases that were still open then
                moments: Iterator[Any] = (row.get(name) or until for name in AttemptPhases._fields[1:])
                self._goodput.restore_attempt(AttemptPhases(row["time"], *moments), steps.get(number, []), measured)

    def begin_attempt(self, number: int, nodes: list[str], resumed: str | None) -> None:
        """`nodes` are in rank order. `resumed` names the save that the attempt starts from."""
        with self._errors_as_warnings():
            self._attempt, self._nan_count = number, 0
            self._sources = SourceChooser(SILENT_SECONDS + 2 * self._least_interval)
            self._node_ranks = {name: rank for rank, name in enumerate(nodes)}
            self._goodput.begin_attempt(self._now(), resumed)
            self._task = self._task or asyncio.ensure_future(self._keep_publishing())
            self._has_news = True

    def end_attempt(self, state: RunState) -> None:
        """`state` is the one that the run would have if it ended here."""
        with self._errors_as_warnings():
            failed = state in (RunState.FAILED, RunState.LOST)
            needs_save = failed or (state == RunState.STOPPED and self._follows_saves)
            self._goodput.end_attempt(self._now(), failed, needs_save, stopped=state == RunState.STOPPED)
            self._store_lateness()
            self._has_news = True

    def note_save(self, save: SaveSummary) -> None:
        with self._errors_as_warnings():
            if self._attempt and save["unproven"] and save["unproven"] != self._unproven:
                self._goodput.note_save(save["unproven"], self._now())
            self._unproven = save["unproven"]
            if (save["name"], save["time"]) not in self._saves:
                self._saves.append((save["name"], save["time"]))
                if self._attempt:  # else an earlier run wrote it
                    moment = min(self._now(), save["time"] - time.time() + self._now())
                    self._goodput.note_save(save["name"], moment)
                    self._add("save", moment, attempt=self._attempt, name=save["name"][:200])

    def receive(self, node: str, event: Message) -> None:
        with self._errors_as_warnings():
            if "warning" in event:
                topic, text = event["warning"]
                if topic in self._node_warnings or len(self._node_warnings) < MAX_WARNING_TOPICS:
                    self._node_warnings.setdefault(topic, {})[node] = text
                    self._has_news = True
            if "sample" in event:
                self._notes[node] = event["notes"]
                self._add("node", self._now(), node=node, **event["sample"])
            if "readings" in event and event["attempt"] == self._attempt:
                self._receive_readings(node, event["readings"])

    def add_lateness(self, delays_ms: Sequence[float | None], step_ms: float | None = None) -> None:
        """Store how late each rank is in a step. Call it at any rate."""
        with self._errors_as_warnings():
            self._lateness = self._lateness or RowMerger()
            late = [None if delay is None else round(delay, 1) for delay in delays_ms]
            self._lateness.add({"step_ms": rounded(step_ms, 3), "late_ms": late})
            if self._now() - self._lateness_stored >= max(LATENESS_INTERVAL, len(late) / RANKS_PER_SECOND):
                self._store_lateness()

    def hardware_notes(self, node: str) -> list[str]:
        """What the node's last samples show that could slow it: throttling, a low clock, link errors."""
        return list(self._notes.get(node, []))

    async def flush(self, timeout: float | None = None) -> None:
        """Update the summary and the history now."""
        with self._errors_as_warnings():
            self._publish()
            await asyncio.wait([self._write()], timeout=timeout)

    async def close(self) -> None:
        self._is_closing = True
        if self._task:
            self._task.cancel()
            await self.flush(CLOSE_TIMEOUT)

    def _receive_readings(self, node: str, readings: list[list[Any]]) -> None:
        now = self._now()
        if not self._sources.counts(self._node_ranks[node], sum("loss" in values for *__, values in readings), now):
            return
        for age, step, values in readings:
            self._goodput.note_progress(now - age, step)
            newest = self._newest["values"]
            for name, value in values.items():
                if not math.isfinite(value):
                    newest.pop(name, None)  # its last good value would pass for health
                elif name in newest or len(newest) < MAX_NAMES:
                    newest[name] = value
            self._newest["step"] = self._newest["step"] if step is None else step
            if "loss" in values:
                self._check_loss(values["loss"], step)
            stored = {name: rounded(value) for name, value in values.items()}
            self._add("progress", now - age, attempt=self._attempt, step=step, values=stored)
        self._has_news = True

    def _check_loss(self, loss: float, step: int | None) -> None:
        where = "" if step is None else f" at step {step}"
        if math.isfinite(loss):
            if self._nan_count >= NAN_READINGS:
                self._warn("nan", f"The loss became NaN or infinite{self._nan_since}, and was finite again{where}.")
            self._nan_count = 0
            return
        self._nan_since = self._nan_since if self._nan_count else where
        self._nan_count += 1
        if self._nan_count == NAN_READINGS:
            self._warn(
                "nan",
                f"The loss became {'NaN' if math.isnan(loss) else 'infinite'}{self._nan_since}, and has stayed so. "
                "Later saves are probably useless. Check the job's learning rate and data.",
            )

    def _store_lateness(self) -> None:
        if self._lateness:
            self._lateness_stored = self._now()
            self._add("lateness", self._now(), attempt=self._attempt, **self._lateness.result())
            self._lateness = None

    async def _keep_publishing(self) -> None:
        published = -math.inf
        for count in itertools.count():
            await asyncio.sleep(max(self._least_interval, 1 if count < YOUNG_UPDATES else UPDATE_INTERVAL))
            with self._errors_as_warnings():
                if self._has_news or self._now() - published >= IDLE_UPDATE_INTERVAL:
                    published = self._now()
                    self._publish()
                if self._rows and not (self._writing and not self._writing.done()):
                    self._writing = self._write()

    def _publish(self) -> None:
        self._has_news = False
        for topic, texts in self._node_warnings.items():
            node, text = next(iter(texts.items()))
            others = list(texts)[1:]
            more = f" and {len(others) - 3} more" if len(others) > 3 else ""
            self._warn(topic, f"{node}: {text}" + (f" Also on {', '.join(others[:3])}{more}." if others else ""))
        self._store_attempts()
        newest = {**self._newest, "values": dict(self._newest["values"])}
        has_any = newest["values"] or self._nan_count
        self._update(metrics=newest if has_any else None, goodput=self._goodput.result(self._now()))

    def _store_attempts(self) -> None:
        """Store each attempt's phases whenever they change. None stands for a phase that lasts until now."""
        now, rows = self._now(), {}
        phases = self._goodput.phases(now)
        for number, each in enumerate(phases, self._attempt - len(phases) + 1):
            began, *moments = (None if moment == now and not self._is_closing else round(moment, 2) for moment in each)
            rows[number] = {"kind": "attempt", "time": began, "attempt": number, **dict(zip(each._fields[1:], moments))}
            if began and rows[number] != self._attempt_rows.get(number):
                self._rows.append(rows[number])
        self._attempt_rows = rows

    def _add(self, kind: str, moment: float, **content: Any) -> None:
        self._rows.append({"kind": kind, "time": round(moment, 2), **content})

    def _write(self) -> asyncio.Future[None]:
        rows = list(self._rows)
        self._rows.clear()
        writing = asyncio.get_running_loop().run_in_executor(self._writer, self._history.append, rows)
        writing.add_done_callback(self._check_written)
        return writing

    def _check_written(self, writing: asyncio.Future[None]) -> None:
        with self._errors_as_warnings():
            if isinstance(error := writing.exception(), OSError):
                self._warn("history", f"Some of the history of metrics was not stored: {error.strerror}.")
            elif error:
                raise error

    def _now(self) -> float:
        return self._epoch + time.monotonic()

    @contextlib.contextmanager
    def _errors_as_warnings(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn("metrics", f"Muster could not record the job's metrics: {error!r}. The job is not affected.")
