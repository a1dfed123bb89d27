"""Define the spec that a node gets for one benchmark round, and the results that it returns."""

from __future__ import annotations

from typing import Literal, TypedDict

from ..diagnosis.transport import Transport

TestKind = Literal["perftest", "torch", "nccl_tests", "burn"]


class Participant(TypedDict):
    name: str
    address: str
    port: int  # where its agent listens
    interface: str
    ranks: int  # how many processes it runs in an all-reduce


class TestCase(TypedDict):
    """One test on one or more nodes. All nodes run their tests in the controller's order, which prevents deadlock."""

    id: int
    kind: TestKind
    members: list[Participant]  # the first one is the leader
    rail: int | None
    ports: list[str]  # for perftest, each member's RDMA port: "mlx5_4:1"
    enough_gbps: float  # below this in GPU memory, host memory is tried too
    sizes: list[int]  # for an all-reduce, in bytes
    env: dict[str, str]


class NcclTestsBuild(TypedDict):
    """The path of all_reduce_perf, with the library folders and the MPI that it needs."""

    program: str
    libraries: list[str]
    mpi_home: str | None


class BurnConfig(TypedDict):
    script: str  # the source of the worker
    seconds: float
    heartbeat_timeout: float  # the burn-in stops if the controller is silent for this long


class NodeConfig(TypedDict):
    """The settings that all tests on one node share."""

    python: str
    script: str  # the source of the torch test
    backend: str
    build: NcclTestsBuild | None
    gpus: int
    gpu_vendor: str | None
    gpu_addresses: list[str | None]  # on the PCI bus, by index
    env: dict[str, str]
    library_folders: list[str]  # of NCCL's plugins
    bw_args: list[str]
    lat_args: list[str]
    timeout: float  # for one program
    burn: BurnConfig


class RoundSpec(TypedDict):
    node: str
    tests: list[TestCase]
    config: NodeConfig
    connect_timeout: float  # how long to wait for the other nodes' agents to start
    token: str  # authenticates the agents to each other


class ProgramResult(TypedDict):
    """The outcome of one program on one node."""

    label: str
    command: str
    code: int | None  # None if it was killed
    timed_out: bool
    output: str


class TestResult(TypedDict):
    """One node's result of one test."""

    test_id: int
    connection_error: str | None  # why the members could not connect, or were disconnected
    node_error: str | None  # why this node could not run its part
    programs: list[ProgramResult]
    transport: Transport | None
