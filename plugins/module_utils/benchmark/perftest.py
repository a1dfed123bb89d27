"""Run perftest between two nodes on one rail: bandwidth in each direction, then latency."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TypedDict

from ..probe import kernel
from ..probe.nvidia import has_peer_memory
from ..probe.programs import Program
from . import topology
from .data_direct import data_direct_device
from .perftest_output import read_perftest
from .perftest_relay import LOOPBACK, HandshakeRelay
from .runner import RunningProgram, TestRunner, free_port

BANDWIDTH, LATENCY = "ib_write_bw", "ib_write_lat"
# A program's label is its mode and the index of the member that sends: "gpu 0", "latency 0".
GPU_MODE, HOST_MODE, LATENCY_MODE = "gpu", "host", "latency"
TCP_LISTEN = "0A"  # the state in /proc/net/tcp


class PerftestFeatures(TypedDict):
    ipv6: bool
    gpu_memory: bool
    gids: dict[str, int]


async def run_perftest(runner: TestRunner) -> None:
    pair = _PerftestPair(runner)
    await pair.negotiate()
    gbps = await pair.measure_both_directions(GPU_MODE) if pair.use_gpu_memory else None
    # A test in host memory tells a bad link from a slow or missing path between the GPU and the adapter.
    if gbps is None or gbps < runner.test["enough_gbps"]:
        gbps = await pair.measure_both_directions(HOST_MODE)
    if gbps is not None:  # on a dead link, ib_write_lat would wait for ever
        await pair.measure(LATENCY_MODE, sender=0)


class _PerftestPair:
    def __init__(self, runner: TestRunner) -> None:
        self._runner, self._group = runner, runner.group
        self._device, __, self._port = runner.test["ports"][runner.group.index].partition(":")
        self._help = Program([BANDWIDTH, "--help"], 60).result()[1]  # Debian 12's build then exits with 1
        self._common_args = ["-d", self._device, "-i", self._port, "-F"]
        self._gpu_option = "--use_rocm" if runner.config["gpu_vendor"] == "amd" else "--use_cuda"
        self._use_relay = False
        self.use_gpu_memory = False

    async def negotiate(self) -> None:
        """Choose the options that both ends support."""
        local: PerftestFeatures = {
            "ipv6": "--ipv6-addr" in self._help,
            "gpu_memory": f"{self._gpu_option}=" in self._help and self._runner.config["gpus"] > 0,
            "gids": topology.roce_gids(self._device, self._port),
        }
        ends: list[PerftestFeatures] = await self._group.all_gather(local)
        self.use_gpu_memory = all(end["gpu_memory"] for end in ends)
        if kinds := [kind for kind in topology.GID_KINDS if all(kind in end["gids"] for end in ends)]:
            self._common_args += ["-x", str(local["gids"][kinds[0]])]
        if ":" in self._group.leader["address"]:
            self._use_relay = not all(end["ipv6"] for end in ends)
            if not self._use_relay:
                self._common_args.append("--ipv6-addr")

    async def measure_both_directions(self, mode: str) -> float | None:
        """The bandwidth of the slower direction, or None if either one fails."""
        forward = await self.measure(mode, sender=0)
        backward = await self.measure(mode, sender=1) if forward else None
        return min(forward, backward) if forward and backward else None

    async def measure(self, mode: str, sender: int) -> float | None:
        """Run the client on `sender` and the server on the other member. Both return the client's measurement."""
        label, receiver = f"{mode} {sender}", 1 - sender
        # Without stdbuf, the buffered output of a program that has to be killed is lost.
        argv = ["stdbuf", "-oL", *self._command(mode)]
        value = None
        with contextlib.closing(HandshakeRelay(self._group, label)) as relay:
            if self._group.index == receiver:
                port = free_port()
                server = self._runner.start(label, [*argv, "-p", str(port)])
                # The client does not retry, and a probing connection would use up the only one that the server accepts.
                listening = await self._runner.wait_until(lambda: _is_listening(port), server)
                if listening and self._use_relay:
                    await relay.connect_to_server(port)
                await self._group.all_gather(port if listening else None)
                await self._finish(server, already_failed=not listening)
            elif port := (await self._group.all_gather())[receiver]:
                address = self._runner.test["members"][receiver]["address"]
                if self._use_relay:
                    address, port = LOOPBACK, await relay.listen_for_client()
                value = await self._finish(self._runner.start(label, [*argv, "-p", str(port), address]))
            # The relay must stay open until both programs have exited.
            return (await self._group.all_gather(value))[sender]

    async def _finish(self, program: RunningProgram, already_failed: bool = False) -> float | None:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(program.process.pid, topology.local_cpus(self._device))
        (result,) = await self._runner.wait([program], already_failed=already_failed)
        output = read_perftest(result["output"])
        return output["gbps"] or output["latency_us"]

    def _command(self, mode: str) -> list[str]:
        config = self._runner.config
        if mode == LATENCY_MODE:  # perftest cannot poll GPU memory, so this always uses host memory
            return [LATENCY, *self._common_args, "-n", "1000", *config["lat_args"]]
        argv = [BANDWIDTH, *self._common_args, "--report_gbits", "-s", str(1 << 20), "-q", "2", "-D", "4"]
        if mode == GPU_MODE:
            argv += self._gpu_arguments()
        return [*argv, *config["bw_args"]]

    def _gpu_arguments(self) -> list[str]:
        """Take the path to GPU memory that NCCL would. perftest accepts these options only in this order."""
        option, config = self._gpu_option, self._runner.config
        is_off = option != "--use_cuda" or {**os.environ, **self._runner.env}.get("NCCL_IB_DATA_DIRECT") == "0"
        direct = data_direct_device(self._device) if "--use_data_direct" in self._help and not is_off else None
        gpu = topology.nearest_gpu(self._device, self._runner.test["rail"] or 0, config["gpu_addresses"], direct)
        if direct:
            return [f"{option}={gpu}", f"{option}_dmabuf", "--use_data_direct"]
        use_dmabuf = f"{option}_dmabuf" in self._help and not has_peer_memory()
        return [f"{option}={gpu}", *([f"{option}_dmabuf"] if use_dmabuf else [])]


def _is_listening(port: int) -> bool:
    tables = (kernel.text(Path("/proc/net", name)) or "" for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines())
    return any(row[1].endswith(f":{port:04X}") and row[3] == TCP_LISTEN for row in rows)
