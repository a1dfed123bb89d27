"""Node 0's real leader and many real members over loopback. Only the jobs on the nodes are simulated.

    python -m support.swarm NODES

prints what node 0's process used, as JSON. The last node fails, which must stop all the others.
"""

import asyncio
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from ansible_collections.muster.cluster.plugins.module_utils.common.ports import free_ports
from ansible_collections.muster.cluster.plugins.module_utils.common.run_model import cause
from ansible_collections.muster.cluster.plugins.module_utils.supervisor.follower import Follower
from ansible_collections.muster.cluster.plugins.module_utils.supervisor.main import lead

from . import ROOT

LIMITS = dict.fromkeys(("time_limit", "hang_timeout", "require_rdma", "max_restarts", "grace", "save_grace"), 0)
LIMITS |= {
    "start_timeout": 300,
    "peer_timeout": 120,
    "startup_order": "any",
    "stop_criteria": "all-done",
    "watch": False,
}


class Node:
    def __init__(self, name, fails):
        self.name, self.fails, self.gone, self.halted = name, fails, asyncio.Event(), asyncio.Event()
        self.output = SimpleNamespace(note=lambda text: None, add=lambda text: None)
        self.is_preparing = False
        self.summary = self.ending = None

    def report(self, summary):
        self.summary = summary

    def heartbeat(self):
        return {"attempt": 1, "idle": 0, "transport": "ib"}

    async def on_register(self):
        return {}

    async def on_run(self, **_):
        await (self.gone if self.fails else self.halted).wait()
        why = cause("cuda_oom" if self.fails else "terminated", self.name, "evidence", "advice")
        result = {"exit_code": 1 if self.fails else 143, "exited_before_signal": self.fails, "cause": why}
        return result | {"weak": False, "doubtful": False, "was_loading": False, "progress": [], "transport": "ib"}

    async def on_ready(self):
        pass

    async def on_go(self):
        self.gone.set()

    async def on_halt(self, **_):
        self.halted.set()

    async def on_end(self, ending, **_):
        self.ending = ending


def member_of(name, names, port):
    run = {"nodes": names, "spares": 0, "checkpoint_dir": None, "id": "swarm"}
    spec = {"run": run, "node": name, "limits": LIMITS, "token": "t", "deadline": None, "after": None, "notifier": None}
    spec |= {"head_address": "127.0.0.1", "head_port": port, "launcher": {"needs_hostfile": False}}
    spec["allocation"] = None
    return spec, Follower(spec, lambda _: Node(name, fails=name == names[-1]))


async def others(names, port):
    members = [member_of(name, names, port)[1] for name in names[1:]]
    await asyncio.gather(*(follower.run() for follower in members))
    return all(follower.node.ending["agreed"] for follower in members)


async def head(names, port, folder):
    spec, follower = member_of(names[0], names, port)
    leader = await lead(spec, Path(folder), follower)
    work, files = [asyncio.ensure_future(each.run()) for each in (leader, follower)], 0
    while not (await asyncio.wait(work, timeout=0.01, return_when=asyncio.FIRST_COMPLETED))[0]:
        files = max(files, len(os.listdir("/proc/self/fd")))
    return {"summary": follower.node.summary, "files": files}


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def main(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    names, port = [f"node-{number}" for number in range(count)], free_ports(None)[0]
    if not os.fork():
        os._exit(not asyncio.run(others(names, port)))
    began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF)
    first = megabytes("VmRSS")
    with tempfile.TemporaryDirectory() as folder:
        found = asyncio.new_event_loop().run_until_complete(head(names, port, folder))
    most = megabytes("VmHWM")
    after = resource.getrusage(resource.RUSAGE_SELF)
    found |= {"seconds": time.perf_counter() - began, "megabytes": most - first}
    found |= {"cpu": sum(after[:2]) - sum(before[:2]), "all_agreed": os.wait()[1] == 0}
    print(json.dumps(found), flush=True)
    os._exit(0)  # as a supervisor does, with its connections open


def swarm(count):
    env = {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/collections"}
    return json.loads(
        subprocess.check_output([sys.executable, "-m", "support.swarm", str(count)], env=env, timeout=300)
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
