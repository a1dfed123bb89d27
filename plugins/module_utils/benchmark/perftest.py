"""perftest between two nodes on one rail: bandwidth in each direction, then latency."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TypedDict

from ..probe import kernel
from ..probe.gpus import has_peer_memory
from ..probe.programs import Program
from . import topology
from .peers import free_port
from .perftest_output import read_perftest
from .perftest_relay import LOOPBACK, HandshakeRelay
from .runner import TestRunner

BANDWIDTH, LATENCY = "ib_write_bw", "ib_write_lat"
# Runs are labelled with what they test and with the place of the member that sends: "gpu 0", "latency 0".
GPU_MODE, HOST_MODE, LATENCY_MODE = "gpu", "host", "latency"
LISTENING = "0A"


class PerftestFeatures(TypedDict):
    ipv6: bool
    cuda: bool
    gids: dict[str, int]


def run_perftest(runner: TestRunner) -> None:
    pair = _PerftestPair(runner)
    sound = pair.in_both_directions(GPU_MODE) if pair.cuda else None
    # Host memory tells a bad link from a GPU that the adapter cannot reach, or not quickly.
    if sound is None or sound < runner.test["enough_gbps"]:
        sound = pair.in_both_directions(HOST_MODE)
    if sound is not None:  # on a dead link, ib_write_lat would wait for ever
        pair.measure(LATENCY_MODE, 0)


class _PerftestPair:
    def __init__(self, runner: TestRunner) -> None:
        self.runner, self.group = runner, runner.group
        self.device, _, port = runner.test["ports"][self.group.place].partition(":")
        # Debian 12's build exits with 1 after its help.
        self.usage = Program([BANDWIDTH, "--help"], 60).result()[1]
        own: PerftestFeatures = {
            "ipv6": "--ipv6-addr" in self.usage,
            "cuda": "--use_cuda=" in self.usage and runner.config["gpus"] > 0,
            "gids": topology.roce_gids(self.device, port),
        }
        both: list[PerftestFeatures] = self.group.all_gather(own)
        self.cuda = all(end["cuda"] for end in both)
        self.common = ["-d", self.device, "-i", port, "-F"]
        if kinds := [kind for kind in topology.GID_KINDS if all(kind in end["gids"] for end in both)]:
            self.common += ["-x", str(own["gids"][kinds[0]])]
        over_ipv6 = ":" in self.group.leader["address"]
        self.relayed = over_ipv6 and not all(end["ipv6"] for end in both)
        self.common += ["--ipv6-addr"] * (over_ipv6 and not self.relayed)

    def in_both_directions(self, memory: str) -> float | None:
        there = self.measure(memory, 0)
        back = there and self.measure(memory, 1)
        return min(there, back) if there and back else None

    def measure(self, mode: str, sender: int) -> float | None:
        """The sender's figure, which both members get."""
        sends = self.group.place == sender
        # Without stdbuf, a program that has to be stopped takes all that it has printed with it.
        label, argv = f"{mode} {sender}", ["stdbuf", "-oL", *self._command(mode)]
        with contextlib.closing(HandshakeRelay(self.group)) as relay:
            if sends:
                port = self.group.all_gather()[1 - sender]
                if port is None:
                    self.group.all_gather()
                    return None
                address = LOOPBACK if self.relayed else self.runner.test["members"][1 - sender]["address"]
                program = self.runner.start(
                    label, [*argv, "-p", str(relay.await_client() if self.relayed else port), address]
                )
            else:
                port = free_port()
                program = self.runner.start(label, [*argv, "-p", str(port)])
                # The client does not retry, and a trial connection would use up the server's only one.
                port = port if self.runner.wait_until(lambda: _listens(port), program) else None
                if port and self.relayed:
                    relay.call_server(port)
                self.group.all_gather(port)
            with contextlib.suppress(OSError):
                os.sched_setaffinity(program.process.pid, topology.local_cpus(self.device))
            (run,) = self.runner.attend([program], relay, doomed=port is None)
        parsed = read_perftest(run["output"])
        return self.group.all_gather(parsed["gbps"] or parsed["latency_us"])[sender]

    def _command(self, mode: str) -> list[str]:
        config = self.runner.config
        if mode == LATENCY_MODE:  # perftest cannot poll GPU memory, so this is always in the host's
            return [LATENCY, *self.common, "-n", "1000", *config["lat_args"]]
        argv = [BANDWIDTH, *self.common, "--report_gbits", "-s", str(1 << 20), "-q", "2", "-D", "4"]
        if mode == GPU_MODE:
            argv.append(f"--use_cuda={topology.nearest_gpu(self.device, self.runner.test['rail'] or 0)}")
            argv += ["--use_cuda_dmabuf"] * ("--use_cuda_dmabuf" in self.usage and not has_peer_memory())
        return [*argv, *config["bw_args"]]


def _listens(port: int) -> bool:
    tables = (kernel.text(Path("/proc/net", name)) or "" for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines())
    return any(row[1].endswith(f":{port:04X}") and row[3] == LISTENING for row in rows)
