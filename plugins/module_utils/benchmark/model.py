"""What the controller asks of a node in one round of a benchmark, and what it gets back."""

from __future__ import annotations

from typing import Literal, TypedDict

from ..diagnosis.transport import Transport

TestKind = Literal["perftest", "torch", "nccl_tests"]


class Participant(TypedDict):
    name: str
    address: str
    port: int  # where its agent waits for the others
    interface: str
    ranks: int  # its processes in an all-reduce


class TestCase(TypedDict):
    """One test among some nodes. Every node takes its bouts in the controller's order, so none waits in a circle."""

    id: int
    kind: TestKind
    members: list[Participant]  # the first one leads
    rail: int | None
    ports: list[str]  # for perftest, each member's: "mlx5_4:1"
    enough_gbps: float  # below this in GPU memory, host memory is tried too
    sizes: list[int]  # for an all-reduce, in bytes
    env: dict[str, str]


class NcclTestsBuild(TypedDict):
    """An all_reduce_perf, and what it runs with."""

    program: str
    libraries: list[str]
    mpi_home: str | None


class NodeConfig(TypedDict):
    """What one node runs its bouts with."""

    python: str
    script: str  # the text of the torch test
    backend: str
    build: NcclTestsBuild | None
    gpus: int
    env: dict[str, str]
    bw_args: list[str]
    lat_args: list[str]
    timeout: float  # for one program


class RoundSpec(TypedDict):
    node: str
    tests: list[TestCase]
    config: NodeConfig
    connect_timeout: float  # for the other nodes' agents to be started
    token: str  # authenticates the agents to each other


class ProgramResult(TypedDict):
    """One program, as one node saw it."""

    label: str
    command: str
    code: int | None  # None where it was stopped
    timed_out: bool
    output: str


class TestResult(TypedDict):
    """One node's side of a bout."""

    test_id: int
    connection_error: str | None  # why the members did not meet, or lost each other
    node_error: str | None  # why this node could not do its part
    programs: list[ProgramResult]
    transport: Transport | None
