"""The worker's half of watching. A stand-in has NCCL's flight recorder, which CPU builds of torch lack."""

import os
import pickle
import socket
import subprocess
import sys
import uuid
from types import SimpleNamespace

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.supervisor.watch_agent import socket_address
from support import ROOT
from support.simulated_ranks import entry

from muster_watch.recorder import Recorder  # isort: skip (simulated_ranks puts it on the path)


class Torch:
    """The private names of torch that the hook reads. The counters move as in ProcessGroupNCCL.cpp."""

    def __init__(self, monkeypatch):
        self.entries, self.status, self.full_dumps = [], {}, 0
        groups = {"0": self, "1": object()}
        self.world = SimpleNamespace(
            _default_pg=self,
            pg_names={group: name for name, group in groups.items()},
            pg_group_ranks={groups["0"]: dict.fromkeys(range(8)), groups["1"]: {3: 0, 7: 1}},
        )
        self.c10d, self.graph = SimpleNamespace(_dump_nccl_trace=self.dump), SimpleNamespace()
        monkeypatch.setitem(sys.modules, "torch._C._distributed_c10d", self.c10d)
        monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", SimpleNamespace(_world=self.world))
        monkeypatch.setitem(sys.modules, "torch.cuda", SimpleNamespace(graph=self.graph))
        self.recorder = Recorder()

    def rank(self):
        return 3

    def dump(self, includeCollectives, includeStackTraces):
        self.full_dumps += includeCollectives
        return pickle.dumps({"pg_status": self.status, **({"entries": self.entries} if includeCollectives else {})})

    def call(self, number, group="0", **more):
        self.entries.append(entry(number, group=group, **more))
        status = self.status.setdefault(group, {"last_completed_collective": -1})
        status["last_enqueued_collective"] = number
        if self.entries[-1]["retired"]:
            status["last_completed_collective"] = number

    def seconds(self, count):
        for _ in range(count):
            self.recorder.poll(1, None)
        return self.recorder.waited


@pytest.fixture
def torch(monkeypatch):
    return Torch(monkeypatch)


def test_a_wait_is_counted_from_the_counters_alone(torch):
    torch.call(1)
    assert torch.seconds(5) == 0
    torch.call(2, retired=False)
    torch.call(3, retired=False, size=5)
    assert (torch.seconds(6), torch.full_dumps) == (5, 0)
    (queue,) = torch.recorder.calls()["queues"]
    assert (queue["pending"], queue["last"], queue["calls"]["2"]) == (2, 3, "all_reduce of 1000 Float")


def test_a_pending_call_is_no_wait_while_other_calls_finish(torch):
    torch.call(1, "1", retired=False)
    for number in range(1, 10):
        torch.call(number)
        assert torch.seconds(1) == 0


def test_a_wait_that_leaves_no_entry_is_counted_until_the_next_call(torch):
    library = {}
    exec(compile("def recv(): yield", "torch/distributed/distributed_c10d.py", "exec"), library)
    first, second = library["recv"](), library["recv"]()
    waits = []
    for call in (first, first, first, second):
        torch.recorder.poll(1, call.gi_frame)
        waits.append((torch.recorder.blocked, torch.recorder.waited))
    assert waits == [("recv", 0), ("recv", 1), ("recv", 2), ("recv", 0)]


def test_the_peer_of_a_receive_gets_its_global_rank(torch):
    torch.call(1, "1", name="nccl:recv 0<-1", is_p2p=True, retired=False)
    torch.seconds(3)
    assert [(queue["group"], queue["peers"]) for queue in torch.recorder.calls()["queues"]] == [("1@3", [7])]


def test_a_destroyed_group_waits_no_more(torch):
    torch.call(1, retired=False)
    assert torch.seconds(3) == 2
    torch.world._default_pg = None
    assert torch.seconds(3) == 0


@pytest.mark.parametrize("was_seen", [True, False])
def test_the_calls_of_a_destroyed_group_are_not_those_of_a_new_one_with_its_name(torch, was_seen):
    torch.call(9)
    torch.seconds(was_seen)
    torch.world._default_pg = Torch.__new__(Torch)
    torch.call(1, "5", process_group=("0", "default_pg"))
    torch.seconds(1)
    assert [(queue["group"], queue["last"]) for queue in torch.recorder.calls()["queues"]] == [("0@0", 1)]


@pytest.mark.parametrize("setting", ["graphs", "TORCH_NCCL_CUDA_EVENT_CACHE=0", "TORCH_NCCL_BLOCKING_WAIT=1"])
def test_entries_are_not_read_when_that_could_harm_the_job(torch, monkeypatch, setting):
    if setting == "graphs":
        torch.graph.default_capture_stream = object()
    else:
        monkeypatch.setenv(*setting.split("="))
    torch.call(1, retired=False)
    torch.seconds(1)
    assert (torch.recorder.timings(100)["groups"], torch.recorder.calls()["queues"], torch.full_dumps) == ({}, [], 0)
    torch.seconds(3)
    assert len(torch.recorder.calls()["queues"]) == (0 if "BLOCKING" in setting else 1)


@pytest.mark.parametrize("functions", [{}, {"_dump_nccl_trace": lambda: pickle.dumps([])}])
def test_an_old_torch_gives_nothing(torch, functions):
    vars(torch.c10d).clear()
    vars(torch.c10d).update(functions)
    torch.call(1, retired=False)
    assert (torch.seconds(3), torch.recorder.calls()["queues"], torch.recorder.timings(100)["groups"]) == (0, [], {})


@pytest.fixture
def worker(tmp_path):
    """Starts a process with the hooks and an empty package named torch. Gives it with the supervisor's socket."""
    (tmp_path / "torch/distributed").mkdir(parents=True)
    job, started = uuid.uuid4().hex, []
    env = {"PYTHONPATH": f"{ROOT}/training_library/hooks:{tmp_path}", "MUSTER_WATCH": "1", "MUSTER_JOB_ID": job}

    def start(code, python=sys.executable):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen([python, "-c", code], env=env | {"RANK": "5"}, text=True, **pipes))
        return started[-1]

    with socket.create_server(socket_address(job), family=socket.AF_UNIX) as server:
        server.settimeout(90)
        yield start, server
    for process in started:
        process.kill()
        process.communicate()


def test_the_job_sees_no_thread_and_survives_the_supervisor(worker):
    start, server = worker
    process = start("import threading, torch.distributed; input(); print(len(threading.enumerate()))")
    with server.accept()[0] as connection:
        assert connection.recv(4096).startswith(b'{"rank":5,"joined":false,"waited":0')
    assert (process.communicate("\n"), process.returncode) == (("1\n", ""), 0)


def test_an_unknown_format_is_reported_and_the_job_goes_on(worker):
    start, server = worker
    world = "types.SimpleNamespace(_world=types.SimpleNamespace(_default_pg=1))"
    process = start(
        f"import sys, types; sys.modules['torch.distributed.distributed_c10d'] = {world}\n"
        "import torch.distributed; input()"
    )
    with server.accept()[0] as connection:
        assert connection.recv(4096).startswith(b'{"error":"TypeError')
    assert (process.communicate("\n"), process.returncode) == (("", ""), 0)


def test_a_rank_s_forked_child_has_no_thread_and_does_not_hold_the_connection(worker):
    start, server = worker
    process = start(
        "import os, torch.distributed; input()\n"
        "if not os.fork(): print(len(os.listdir('/proc/self/task')), flush=True); input()"
    )
    with server.accept()[0] as connection:
        connection.settimeout(90)
        assert connection.recv(4096)
        os.write(process.stdin.fileno(), b"\n")
        assert (process.stdout.readline(), connection.recv(4096)) == ("1\n", b"")


# The first dump runs `work` in the watching thread, and the job ends in the middle of it.
EXIT_DURING_A_DUMP = """
import threading, time, torch.distributed
entered, matrix = threading.Event(), torch.ones(400, 400)
def dump(**options):
    entered.set()
    {work}
torch._C._distributed_c10d._dump_fr_trace = dump
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
entered.wait()
"""


@pytest.mark.parametrize(
    "work",
    ["[matrix @ matrix for _ in range(50)]; raise OSError", "time.sleep(3600)"],
    ids=["torch has released the GIL", "the dump never returns"],
)
def test_a_job_that_ends_while_it_is_read_exits_well(worker, torch_env, work):
    start, _ = worker
    process = start(EXIT_DURING_A_DUMP.format(work=work), python=torch_env / "bin/python")
    assert (process.communicate(timeout=120), process.returncode) == (("", ""), 0)
