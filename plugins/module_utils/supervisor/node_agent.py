"""Prepare, start and halt this node's workers. Methods named `on_*` answer node 0's calls."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import shlex
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from typing import Any

from ..common import processes
from ..common.errors import MusterError, not_none
from ..common.files import is_locked, read_json
from ..common.ports import free_ports
from ..common.run_model import (
    HOST_PROCESSES,
    MARKER,
    Ending,
    NodeState,
    NodeStatus,
    RunState,
    Summary,
    SupervisorSpec,
    cause,
    first_state,
    is_live,
    is_requeue,
    job_id,
)
from ..diagnosis.reader import diagnose
from ..metrics.agent import MetricsAgent
from ..rpc.protocol import Message
from ..runs import log, state
from ..slurm import signals
from . import restart_policy, stacks, trace
from .checkpoint_agent import CheckpointAgent
from .end_hook import run_end_hook
from .hostfile import HostEntry, HostfileWriter, shell_token
from .node_failure import NodeFailure, explain
from .notifications import NotifierPipe
from .output import Output
from .preload import PreloadServer
from .relay import OutputRelay
from .trace import logger
from .watch_agent import WatchAgent
from .worker_group import LauncherTraits, WorkerGroup

# How long launch_on_end waits for the end to be posted, since it may shut the node down.
NOTIFY_TIMEOUT = 5


class AttemptResult(NodeFailure):
    """The result of one attempt on one node."""

    exit_code: int
    exited_before_signal: bool  # it ended before we signalled it
    was_loading: bool  # its last lines were about loading a save
    progress: list[float]  # see `_progress`
    clock: float
    transport: str


def _holds_node(status: NodeStatus) -> bool:
    """From a container another run's processes cannot be seen, but its supervisor's lock can."""
    return is_live(status) or (not status["state"]["ending"] and is_locked(Path(status["folder"], state.CLAIM)))


class NodeAgent:
    def __init__(self, spec: SupervisorSpec, folder: Path, tell: Callable[[Message], object]) -> None:
        self._spec = spec
        self._folder = folder
        self._tell = tell
        self._saver = ThreadPoolExecutor(1)
        self._warned_of_log_error = False
        self._job: WorkerGroup | None = None
        self._halt_request: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._work: asyncio.Future[Any] | None = None
        mpi_token = shell_token(spec["token"]) if spec["run"]["mpi"] else None
        secrets = [*spec["secrets"].values(), *([mpi_token] if mpi_token else [])]
        self.output = Output(log.Writer(folder, int(spec["limits"]["log_limit"] * 1e6)), secrets)
        self._metrics = MetricsAgent(spec, folder, tell, lambda: self.output.transport)
        self.output.listener = self._metrics.feed
        checkpoint_dir = spec["run"]["checkpoint_dir"]
        self.checkpoints = CheckpointAgent(spec, checkpoint_dir, folder, tell) if checkpoint_dir else None
        self._hostfile = HostfileWriter(folder, spec["address"], spec["interface"], spec["workers"], mpi_token)
        self._watch = WatchAgent(spec, self.warn)
        self._preload = PreloadServer(folder, self.output.sink, self.warn)
        self._ready, self._go, self._started = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.notifier = NotifierPipe(spec)
        self.stop_requested = asyncio.Event()
        self._slurm_signal: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._prepared: asyncio.Future[Message] | None = None
        on_host = json.loads(os.environ.pop(HOST_PROCESSES, "{}"))
        self.state: NodeState = {
            **first_state(spec, self.output.log.offset),
            "supervisor": on_host.get("supervisor") or processes.identify(os.getpid()),
            "guard": on_host.get("guard") or processes.identify(os.getppid()),
        }

    def begin(self) -> None:
        """Write the first state and begin to prepare unless the run must wait. An error here fails the start."""
        self._claim = state.claim(self._folder)
        earlier = state.load(self._folder) if self.state["allocation"] else None
        if earlier and earlier["run"]["id"] == self._spec["run"]["id"]:
            self.state["log_start"] = earlier["log_start"]
        state.reserve_room(self._folder)
        state.save(self._folder, self.state)
        if not self._spec["after"]:
            self.on_register()

    @property
    def is_preparing(self) -> bool:
        return self._prepared is not None and not self._prepared.done()

    def warn(self, text: str) -> None:
        self._tell({"event": "warning", "text": text})

    def note_slurm_signal(self, reached_workers: bool) -> None:
        if not self._slurm_signal.done():
            self._slurm_signal.set_result(reached_workers)

    async def _has_slurm_signalled(self) -> bool:
        """Whether the workers have had SIGTERM from Slurm. Node 0's halt may arrive a moment before that."""
        await asyncio.wait([self._slurm_signal], timeout=signals.JOB_TIMEOUT)
        return self._slurm_signal.done() and self._slurm_signal.result()

    def report(self, summary: Summary) -> None:
        self.state["summary"] = summary
        self._save()

    def heartbeat(self) -> Message:
        if self.output.log.error and not self._warned_of_log_error:
            self._warned_of_log_error = True
            self.warn(f"Some output was not logged: {self.output.log.error}.")
        active = max(self.output.last_heard, self.checkpoints.changed_at if self.checkpoints else 0)
        transport = self.output.transport
        if self.state["transport"] != transport["transport"]:
            self.state["transport"] = transport["transport"]
            self._save()
        heartbeat = {"attempt": self.state["attempt"], "idle": round(time.monotonic() - active, 1)}
        return {
            **heartbeat,
            "transport": transport["transport"],
            "waited": self._watch.waited(),
            "progress": self._progress(),
            "clock": time.monotonic(),
        }

    def _progress(self) -> list[float]:
        """When this attempt first printed progress, and the last two times, on this node's monotonic clock."""
        reader = self.output.progress
        return [reader.first, *reader.latest] if reader.first else []

    async def _prepare(self) -> Message:
        self._job = WorkerGroup(self._folder / "prepare.sh", self._environment(), self.output, LauncherTraits())
        code, exited_before_signal, lines = await self._run_until_exit(self._job)
        if code and exited_before_signal:
            found = diagnose(lines, failed=True)
            advice = "Fix what the line names, or launch_prepare, and run the job again."
            evidence = (
                found["evidence"] if any(lines) else f"Preparing ended with exit code {code} and printed nothing."
            )
            advice = advice if found["id"] in ("unknown", "user_exception") else found["advice"]
            self.state["exit_code"] = code
            return {"cause": cause("prepare_failed", self.state["node"], evidence, advice)}
        return {"host": self._hostfile.describe(), **(await self.checkpoints.open() if self.checkpoints else {})}

    async def on_join(self) -> Message:
        return {}

    async def on_wait_for_runs(self) -> Message:
        """Return when the runs that this one waits for have ended on this node."""
        from ..runs.status import read_status  # most runs do not wait, and this imports the Slurm backend

        if self.state["summary"]:  # node 0 may not be among the nodes of the awaited run
            self.state["waiting_for"] = self._spec["after"]
            self._save()
        for run_id, folder in self._spec["awaited"].items():
            while (status := await asyncio.to_thread(read_status, Path(folder))) and _holds_node(status):
                if status["state"]["run"]["id"] != run_id:
                    break
                if self.state["summary"] and self.state["waiting_for"] != status["state"]["run"]["name"]:
                    self.state["waiting_for"] = status["state"]["run"]["name"]
                    self._save()
                await asyncio.sleep(0.5)
        return {}

    def on_register(self) -> asyncio.Future[Message]:
        if self._prepared is None:
            self.state["waiting_for"] = None
            if self._spec["after"]:
                self._save()
            self._work = self._prepared = asyncio.ensure_future(self._prepare())
        return self._prepared

    def on_check(self, report: str) -> asyncio.Future[Any]:
        """Under Slurm, run check.sh and return the report that it writes."""

        async def check() -> Any:
            (self._folder / report).unlink(missing_ok=True)
            self._job = WorkerGroup(self._folder / "check.sh", self._environment(), self.output, LauncherTraits())
            await self._run_until_exit(self._job)
            return read_json(self._folder / report)

        self._work = asyncio.ensure_future(check())
        return self._work

    async def on_export(self, variables: dict[str, str]) -> None:
        """Under Slurm, add to the variables of this node's commands."""
        with open(self._folder / "node.sh", "a") as script:
            script.writelines(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())

    async def on_notifier_place(self) -> object:
        return self.notifier.place

    async def on_notify(self, **event: Any) -> None:
        self.notifier.send(**event)

    async def on_master_address(self) -> list[str]:
        """Where the workers can meet, now that this spare has rank 0."""
        return [self._spec["address"], str(free_ports(self._spec["worker_port"])[0])]

    def on_run(self, **options: Any) -> asyncio.Future[AttemptResult]:
        # No await before the halt request is reset, since the next message may be one.
        self._halt_request = asyncio.get_running_loop().create_future()
        self._ready, self._go, self._started = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._work = running = asyncio.ensure_future(self._run(**options))
        for step in (self._ready, self._started):
            running.add_done_callback(lambda __, step=step: step.set())  # type: ignore[misc]
        return running

    async def on_ready(self) -> None:
        """Return when only the start itself is left, so that all nodes start together."""
        await self._ready.wait()

    async def on_go(self) -> None:
        self._go.set()
        await self._started.wait()

    async def _run(
        self, attempt: int, node_rank: int, resume: str | None, hosts: list[list[Any]], master: list[str] | None
    ) -> AttemptResult:
        self.output.begin_attempt()
        await self._watch.begin_attempt()
        environment = self._environment(
            MUSTER_ATTEMPT=str(attempt), MUSTER_NODE_RANK=str(node_rank), MUSTER_RESUME="", MUSTER_CHECKPOINT=""
        )
        if self.checkpoints:
            await self.checkpoints.begin_attempt()
            if resume is not None:
                environment.update(MUSTER_RESUME="1", MUSTER_CHECKPOINT=str(self.checkpoints.folder / resume))
        if master:
            environment.update(MUSTER_MASTER_ADDR=master[0], MUSTER_MASTER_PORT=master[1])
        self.output.relay = OutputRelay(self._tell).add if master and node_rank == 0 else None
        if hosts:
            environment.update(await asyncio.to_thread(self._hostfile.write, [HostEntry(*host) for host in hosts]))
        traits = self._traits(node_rank)
        kills_before = processes.memory_kills()
        self._ready.set()
        await self._go.wait()
        if self._halt_request.done():
            raise MusterError("the job was halted before it began")
        started = time.time()
        descriptors = [*self._hostfile.descriptors, *self._preload.connect(environment)]
        self._metrics.begin_attempt(attempt, node_rank)
        self._job = WorkerGroup(self._folder / "command.sh", environment, self.output, traits, descriptors)
        self._started.set()
        self.state.update({"attempt": attempt, "node_rank": node_rank, "started": started, "exit_code": None})
        self._save()
        code, exited_before_signal, lines = await self._run_until_exit(self._job, announce=True)
        self.state["exit_code"] = code
        self._save()
        await self._metrics.end_attempt(failed=bool(code) and exited_before_signal)
        failure = await asyncio.to_thread(
            explain,
            lines,
            node=self.state["node"],
            code=code,
            by_itself=exited_before_signal,
            kills_before=kills_before,
        )
        return {
            **failure,
            "exit_code": code,
            "exited_before_signal": exited_before_signal,
            "was_loading": bool(code) and restart_policy.mentions_loading(lines),
            "progress": self._progress(),
            "clock": time.monotonic(),
            "transport": self.output.transport["transport"],
        }

    def _traits(self, node_rank: int) -> LauncherTraits:
        launcher = self._spec["launcher"]
        return LauncherTraits(
            watched=launcher["watched"],
            reporting=launcher["reporting"],
            strict=launcher["strict"],
            central=launcher["central"] and node_rank == 0,
        )

    async def _run_until_exit(self, job: WorkerGroup, announce: bool = False) -> tuple[int, bool, list[str]]:
        """Wait until the job ends or is to be halted, and leave nothing of it running."""
        # Workers that started after Slurm's signal have missed it.
        may_be_signalled = announce and self._spec["allocation"] and not self.stop_requested.is_set()
        either: list[asyncio.Future[Any]] = [job.over, self._halt_request]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        code = job.over.result() if job.over.done() else None
        if code and announce:
            self._tell({"event": "failed"})
        lines = await self.output.tail()  # before our signals cause secondary errors
        policy, saving = self._spec["limits"], self._halt_request.done() and self._halt_request.result()
        what = (
            "the job's command"
            if announce
            else "check.sh"
            if self._prepared and self._prepared.done()
            else "prepare.sh"
        )
        logger.info("%s %s", what, "is halted at node 0's request" if code is None else f"ended with exit code {code}")
        signalled = self._has_slurm_signalled if saving and may_be_signalled else None
        halted = await job.halt(policy["grace"], policy["save_grace"] if saving else None, signalled)
        return (halted, False, lines) if code is None else (code, True, lines)

    async def on_halt(self, saving: bool) -> None:
        if not self._halt_request.done():
            self._halt_request.set_result(saving)
        self._go.set()
        if self._work:
            await asyncio.wait([self._work])
        if self.checkpoints:
            self.checkpoints.end_attempt()

    async def on_stacks(self) -> list[stacks.StackLocation]:
        places = await asyncio.to_thread(stacks.collect, self._folder / "dumps")
        for place in places:
            who = "A process" if place["rank"] is None else f"Rank {place['rank']}"
            self.output.note(f"{who} is at {place['where']}\n{place['stack']}")
        return places

    async def on_watch(self, question: str, **args: Any) -> Any:
        return await self._watch.answer(question, **args)

    async def on_transport(self) -> object:
        return self.output.transport

    async def on_end(self, ending: Ending, finished: bool) -> None:
        """`finished` says that the job left no torn save."""
        self.notifier.send("requeue" if is_requeue(ending) else "end", ending=ending)
        await self.on_halt(saving=ending["state"] == RunState.STOPPED)
        await self._preload.close()
        if self.checkpoints:
            await self.checkpoints.close(finished)
        if self._prepared and not is_requeue(ending) and state.has_end_hook(self._folder, self.state):
            await self._run_end_hook(ending)
        await self.output.close()
        self.state["transport"] = self.output.transport["transport"]
        logger.info(
            "this node ends: cause %s, told by node 0: %s", ending["cause"] and ending["cause"]["id"], ending["agreed"]
        )
        await trace.flush()
        self.state["ending"] = ending
        await self._save()

    async def _run_end_hook(self, ending: Ending) -> None:
        await self._save()  # the hook may shut the node down
        await self.notifier.wait_for_exit(NOTIFY_TIMEOUT)
        variables = self._environment(MUSTER_ATTEMPT=str(self.state["attempt"]), **state.end_hook_variables(ending))
        if warning := await run_end_hook(
            self._folder, variables, self.output, self._spec["limits"], self.stop_requested
        ):
            not_none(self.state["summary"])["warnings"].append(warning)

    def _environment(self, **more: str) -> dict[str, str]:
        # The login's PET_* would steer torchrun.
        inherited = {name: value for name, value in os.environ.items() if name[:4] != "PET_"}
        return {
            **inherited,
            **self._spec["secrets"],
            MARKER: job_id(self._spec["run"], self._spec["node"]),
            **more,
        }

    def _save(self) -> asyncio.Future[None]:
        def write(value: NodeState) -> None:
            try:
                state.save(self._folder, value)
            except OSError as error:
                with contextlib.suppress(OSError):
                    print(f"The state could not be written: {error}", file=sys.stderr)

        return asyncio.get_running_loop().run_in_executor(self._saver, write, deepcopy(self.state))
