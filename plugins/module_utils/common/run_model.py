"""The types that describe a run, as they are stored on nodes and sent between them."""

from __future__ import annotations

from enum import Enum
from typing import TypedDict

STATE_VERSION = 1

# An environment variable of a job's processes. It identifies those that outlive both supervisor and guard.
MARKER = "MUSTER_JOB_ID"

# An environment variable of a supervisor in a container: its own and its guard's identity, as the host sees them.
HOST_PROCESSES = "MUSTER_HOST_PROCESSES"

# Under Slurm, the login node keeps a folder by this name beside those of the nodes that the job gets.
BATCH = "sbatch"

# The key under which the webhook's address travels with the job's secrets. No variable can have this name.
NOTIFY_SECRET = "notify url"
MAX_NOTIFIERS = 4

# Causes after which the workers get time to save, and nothing restarts.
STOPS = ("stopped", "time_limit", "gpu_idle", "preempted")

AGAIN = "Run the same name again to go on."


class StoredEnum(str, Enum):
    """An enum that is stored and printed as its value. What is read back from JSON is text, so compare with `==`."""

    def __str__(self) -> str:
        return str(self.value)


class RunState(StoredEnum):
    """A run goes from PENDING to RUNNING, and from either to one of the other states, which are final.

    When Slurm requeues its job, it goes back to PENDING.
    """

    PENDING = "pending"  # queued, or waiting for all nodes to be prepared
    RUNNING = "running"  # also between attempts
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"  # by the user, a time limit or Slurm
    LOST = "lost"  # a node or its supervisor disappeared


class _OptionalDescription(TypedDict, total=False):
    task: str  # the name of a dstack task's file; `command` then has its commands as they are written there
    image_digest: str  # only where a container runs over SSH, and its digest is known


class JobDescription(_OptionalDescription):
    """What a run ran, as node 0 got it."""

    script: str | None
    args: list[str]
    command: str | None
    image: str | None
    commit: str | None  # of the git repository that holds the source
    dirty: bool | None  # its tracked files differed from that commit


class Run(TypedDict):
    """What was launched. The same on every node."""

    id: str
    name: str
    created: float
    nodes: list[str]  # in rank order, spares last; empty while Slurm has given none
    spares: int
    world_size: int
    on_gpus: bool
    launcher: str  # "command" for launch_command
    mpi: bool  # mpirun may start processes on the other nodes
    workload: str | None
    checkpoint_dir: str | None
    # The state of release 0.1.0 lacks these.
    job: JobDescription
    after: list[str]  # the ids of the runs that it waits for; the one that launch_after names comes first


class RunPolicy(TypedDict):
    """The `launch_*` variables of the same names."""

    start_timeout: float
    grace: float
    save_grace: float
    peer_timeout: float
    time_limit: float | None
    hang_timeout: float | None
    watch: bool
    stall_timeout: float | None
    idle_timeout: float | None
    idle_percent: float
    metrics: list[str] | None
    max_restarts: int
    slurm_requeues: int
    require_rdma: bool | None  # None leaves it to the nodes that Slurm gives
    replicate: bool
    checkpoint_marker: str | None
    checkpoint_gather: bool
    fresh: bool
    log_limit: float
    startup_order: str
    stop_criteria: str


class Cause(TypedDict):
    id: str
    node: str | None
    rank: int | None
    evidence: str
    advice: str


class _RequeueNumber(TypedDict, total=False):
    requeue: int  # only if Slurm's job went back to the queue; the first time is 1


class Restart(_RequeueNumber):
    attempt: int  # the one that failed
    cause: Cause
    replacement: str | None


class SaveSummary(TypedDict):
    name: str  # its path in the checkpoint folder
    whole: bool
    time: float  # when it was written
    replicated: bool  # it would survive the loss of a node
    unproven: str | None  # a newer save that is not proven whole


class Metrics(TypedDict):
    step: int | None
    values: dict[str, float]


class Goodput(TypedDict):
    """Where the run's time went, in seconds."""

    share: float  # of the whole time, whose work was kept
    kept: float
    starts: float  # from the start of each attempt until it trained
    faults: float  # from the last progress of a failed attempt until the next attempt
    repeated: float  # work that no save kept
    measured: bool  # False if the job printed no progress, so that its starts count as work


class Straggler(TypedDict):
    """A rank that comes late to its collectives in step after step."""

    node: str
    rank: int
    delay_ms: float  # in each step
    share: float  # of the job's time while it is late
    seconds: float  # for how long it has been late
    current: bool  # False once it has caught up, or its attempt was replaced
    notes: list[str]  # what its node shows, such as throttling


class Summary(TypedDict):
    """What node 0 knows of the whole job."""

    state: RunState
    attempts: int
    transport: str
    cause: Cause | None
    seats: list[str]  # the active nodes, in rank order; format 1 stores them under this name
    exit_codes: dict[str, int | None]
    restarts: list[Restart]
    resumed_from: int | None  # a snapshot's number
    checkpoint: int | None  # the newest snapshot's number
    resumed_save: str | None  # the name of the save that the last attempt began with
    newest_save: SaveSummary | None
    warnings: list[str]
    stragglers: list[Straggler]
    metrics: Metrics | None  # the newest that the job printed
    goodput: Goodput | None
    started: float | None
    ended: float | None
    is_saving: bool  # under Slurm, the workers were told to stop and have not all exited; not in release 0.1.0


class Ending(TypedDict):
    state: RunState  # PENDING if only the allocation ends, and Slurm's job is requeued
    cause: Cause | None
    agreed: bool  # node 0 announced this end for the whole job; otherwise one node concluded it alone


class Identity(TypedDict):
    """Identifies one process. Its id alone may be reused, and means nothing after a reboot."""

    boot: str
    pid: int
    started: int


class NodeState(TypedDict):
    """`<muster_home>/runs/<name>/<node>/state.json`."""

    format_version: int
    run: Run
    node: str
    limits: RunPolicy
    workdir: str
    environment: str
    store: str  # the folder of its checkpoint snapshots
    log_start: int  # the offset at which this run's output begins; a name's runs share one log
    supervisor: Identity
    guard: Identity
    attempt: int
    node_rank: int | None  # None for a spare
    started: float | None  # when this attempt's command was started
    exit_code: int | None
    transport: str
    ending: Ending | None
    summary: Summary | None  # on node 0
    waiting_for: str | None  # on node 0, the run that holds this one back; not in release 0.1.0
    slurm_job: str | None
    # Release 0.1.0 lacks these.
    allocation: int  # see `Allocation.number`
    allocation_log_start: int


class Allocation(TypedDict):
    """One stay of a Slurm job on its nodes, and what it took over from the earlier ones."""

    run: str
    nodes: list[str]
    number: int  # from 0
    slurm_restarts: int  # Slurm's own count, which also has the starts that failed before the batch script ran
    began: float
    log_start: int  # in the batch folder's log
    former_nodes: list[str]  # those of earlier allocations that this one lacks
    summary: Summary | None  # as the last allocation left it
    seconds_used: float  # of launch_time_limit
    requeues_used: int  # of launch_slurm_requeues
    unannounced: Restart | None  # the last requeue, if the leader did not live to report it


class SlurmJob(TypedDict):
    job_id: str
    state: str  # as squeue prints it
    reason: str | None
    requeues: int  # not in release 0.1.0


class NodeStatus(TypedDict):
    """A node's stored state, and what its processes and logs show now."""

    state: NodeState
    folder: str
    supervised: bool
    strays: int  # processes of the job that have outlived both supervisor and guard
    rebooted: bool
    last_line: str
    metrics: Metrics | None
    slurm: SlurmJob | None
    members: list[NodeStatus]  # in the status of a batch folder, those of the job's nodes, and then of its former ones


class LauncherSpec(TypedDict):
    """How the supervisor treats the launcher's workers. The controller's table of launchers fills it in."""

    watched: int  # how many workers to find and watch
    reporting: int  # how many write their exit codes to the path in MUSTER_EXITS
    strict: bool  # a worker's failure fails the job
    central: bool  # node 0's command starts the workers of all nodes
    needs_hostfile: bool


class CheckOptions(TypedDict):
    """For the preflight of a job whose nodes the controller cannot probe."""

    preflight: bool
    allow_busy_gpus: bool
    ib_devices: list[str] | None
    env: dict[str, str]  # the job's own settings of NCCL


class _NodeChecks(TypedDict, total=False):
    checks: CheckOptions  # only under Slurm


class BackendSpec(_NodeChecks):
    """The part of a supervisor's spec that the backend decides."""

    node: str
    address: str
    interface: str
    head_address: str
    head_port: int
    worker_port: int | None  # of the workers' rendezvous; a spare that takes rank 0 tries it first
    deadline: float | None  # seconds from the supervisor's start until the job must stop, to save before Slurm kills it
    after: str | None  # launch_after, if that run is live and the supervisors are the ones that wait for it
    awaited: dict[str, str]  # this node's folders of the runs in `Run.after`, by id


class NotifierHandle(TypedDict):
    pipe: int  # the descriptor that leads to its stdin
    port: int


class SupervisorSpec(BackendSpec):
    """A supervisor's configuration. It arrives on standard input, since it holds secrets."""

    run: Run
    limits: RunPolicy
    workers: int
    gpus: list[int] | None  # the job's, on this node; None for all
    launcher: LauncherSpec
    workdir: str
    environment: str
    store: str
    token: str
    secrets: dict[str, str]
    notifier: NotifierHandle | None  # set on the node, by `spawn_supervisor`
    slurm_job: str | None
    allocation: Allocation | None  # set on a node of a Slurm job


def first_state(spec: SupervisorSpec, log_start: int) -> NodeState:
    nobody: Identity = {"boot": "", "pid": 0, "started": -1}
    return {
        "format_version": STATE_VERSION,
        "run": spec["run"],
        "node": spec["node"],
        "limits": spec["limits"],
        "workdir": spec["workdir"],
        "environment": spec["environment"],
        "store": spec["store"],
        "log_start": log_start,
        "supervisor": nobody,
        "guard": nobody,
        "attempt": 0,
        "node_rank": None,
        "started": None,
        "exit_code": None,
        "transport": "unknown",
        "ending": None,
        "summary": None,
        "waiting_for": None,
        "slurm_job": spec["slurm_job"],
        "allocation": allocation["number"] if (allocation := spec.get("allocation")) else 0,
        "allocation_log_start": log_start,
    }


def first_summary(active: list[str]) -> Summary:
    return {
        "state": RunState.PENDING,
        "attempts": 0,
        "transport": "unknown",
        "cause": None,
        "seats": active,
        "exit_codes": {},
        "restarts": [],
        "resumed_from": None,
        "checkpoint": None,
        "resumed_save": None,
        "newest_save": None,
        "warnings": [],
        "stragglers": [],
        "metrics": None,
        "goodput": None,
        "started": None,
        "ended": None,
        "is_saving": False,
    }


def cause(id: str, node: str | None, evidence: str, advice: str, rank: int | None = None) -> Cause:
    return {"id": id, "node": node, "rank": rank, "evidence": evidence, "advice": advice}


def blame(why: Cause) -> str:
    """Such as `cuda_oom on node-1, rank 11`."""
    where = ", ".join(filter(None, [why["node"], None if why["rank"] is None else f"rank {why['rank']}"]))
    return f"{why['id']} on {where}" if where else why["id"]


def state_for(why: Cause | None) -> RunState:
    """The state of a run that ends with this cause."""
    if why is None:
        return RunState.SUCCEEDED
    if why["id"] in STOPS:
        return RunState.STOPPED
    return RunState.LOST if why["id"] in ("node_lost", "supervisor_died") else RunState.FAILED


def is_requeue(ending: Ending | None) -> bool:
    return ending is not None and ending["state"] == RunState.PENDING


def has_leader(statuses: list[NodeStatus]) -> bool:
    """Whether one of these nodes is node 0, with a live supervisor. Only node 0 keeps the run's summary."""
    return any(each["supervised"] and each["state"]["summary"] for each in statuses)


def loss_of_head(statuses: list[NodeStatus]) -> Cause | None:
    """Why another node has given up on node 0, if node 0 has written no end of its own. Its status comes first."""
    head = statuses[0]["state"] if statuses else None
    if not (head and head["summary"]) or head["ending"] or head["summary"]["ended"]:
        return None
    causes = (ending["cause"] for each in statuses if (ending := each["state"]["ending"]) and not ending["agreed"])
    return next((why for why in causes if why and (why["id"], why["node"]) == ("node_lost", head["node"])), None)


def past_tense(state: RunState) -> str:
    """A final state as the verb of a sentence about the run."""
    return "was lost" if state == RunState.LOST else str(state)


def notifying_ranks(nodes: int) -> list[int]:
    """The node ranks that run a notifier. They are spread out, since neighbours tend to fail together."""
    return sorted({index * (nodes - 1) // (MAX_NOTIFIERS - 1) for index in range(MAX_NOTIFIERS)})


def is_live(status: NodeStatus) -> bool:
    return bool(status["strays"]) or (status["supervised"] and status["state"]["ending"] is None)


def job_id(run: Run, node: str) -> str:
    return f"{run['id']}/{node}"
