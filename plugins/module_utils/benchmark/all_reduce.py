"""Run an all-reduce test on this node, with torch or with nccl-tests."""

from __future__ import annotations

import contextlib
import os
import shlex
from pathlib import Path

from ..common.errors import MusterError, not_none
from ..common.files import write_atomic
from ..diagnosis.transport import Transport, nccl_transport
from ..mpi.installs import MpiInstall, find_mpi
from ..supervisor.hostfile import SHELL, HostEntry, HostfileWriter, shell_token
from .builds import run_environment
from .model import Participant
from .runner import TestRunner, free_port

# MPI only bootstraps NCCL. Restricted to TCP, it leaves the RDMA devices to NCCL and cannot fail on them.
MPI_OVER_TCP = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_coll": "^hcoll,ucc", "OMPI_MCA_btl": "tcp,self"}
# For a program that is linked to MPI and started without mpirun.
MPI_SINGLETON = {**MPI_OVER_TCP, "OMPI_MCA_btl": "self", "OMPI_MCA_ess_singleton_isolated": "1"}


async def run_torch(runner: TestRunner) -> None:
    members, group = runner.test["members"], runner.group
    script = runner.folder / "all_reduce.py"
    script.write_text(runner.config["script"])
    ports = await group.all_gather(free_port() if group.is_leader else None)
    env = {
        "MASTER_ADDR": group.leader["address"],
        "MASTER_PORT": str(ports[0]),
        "WORLD_SIZE": str(sum(member["ranks"] for member in members)),
        "OMP_NUM_THREADS": "1",
    }
    argv = [runner.config["python"], "-u", str(script), runner.config["backend"], *map(str, runner.test["sizes"])]
    first_rank = sum(member["ranks"] for member in members[: group.index])
    workers = []
    for local_rank in range(members[group.index]["ranks"]):
        rank = first_rank + local_rank
        workers.append(runner.start(f"rank {rank}", argv, {**env, "RANK": str(rank), "LOCAL_RANK": str(local_rank)}))
    await runner.wait(workers)
    await group.all_gather()


async def run_nccl_tests(runner: TestRunner) -> None:
    build = not_none(runner.config["build"])  # the scheduler leaves out nodes without all_reduce_perf
    members, sizes = runner.test["members"], runner.test["sizes"]
    mpi = find_mpi(build["mpi_home"])
    env = run_environment(mpi, build["libraries"], {**os.environ, **runner.env})
    argv = [build["program"], "-b", str(sizes[0]), "-e", str(sizes[-1]), "-f", "4", "-c", "1"]
    if len(members) == 1:
        await runner.wait([runner.start("rank 0", [*argv, "-g", str(members[0]["ranks"])], {**env, **MPI_SINGLETON})])
    else:
        await _run_with_mpirun(runner, mpi, [*argv, "-g", "1"], env)


async def _run_with_mpirun(runner: TestRunner, mpi: MpiInstall | None, argv: list[str], env: dict[str, str]) -> None:
    """As in a job, every node serves muster-shell, and the leader's mpirun starts its daemons through it."""
    members, group, folder = runner.test["members"], runner.group, runner.folder
    node = members[group.index]
    # mpirun passes the leader's MPI settings to every rank, so each node's script restores its own. A rank gives up TCP
    # altogether if the list of interfaces names one that its node lacks.
    rank_env = {"OMPI_MCA_btl_tcp_if_include": node["interface"], **runner.env, **env}
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in rank_env.items())
    write_atomic(folder / "rank.sh", f"{exports}exec {shlex.join(argv)}\n", 0o600)

    hostfile = HostfileWriter(folder, node["address"], node["interface"], node["ranks"], shell_token(runner.token))
    with contextlib.closing(hostfile):
        hosts = [HostEntry(*host) for host in await group.all_gather(hostfile.describe())]
        mpi_env = {**env, **MPI_OVER_TCP, **hostfile.write(hosts), "MUSTER_WORKDIR": str(folder)}
        mpi_env["PATH"] = f"{folder / 'bin'}:{({**os.environ, **runner.env, **env})['PATH']}"
        shell = runner.start(SHELL, [SHELL, "--serve"], mpi_env, pass_fds=hostfile.descriptors)
    try:
        if group.is_leader:
            await runner.wait([runner.start("rank 0", _mpirun_command(mpi, members, folder), mpi_env)])
        await group.all_gather()
    finally:
        runner.add_output(SHELL, shell.output())  # the errors of this node's MPI daemon


def _mpirun_command(mpi: MpiInstall | None, members: list[Participant], folder: Path) -> list[str]:
    if mpi is None:
        raise MusterError("mpirun was not found")
    if any(":" in member["address"] for member in members) and not mpi.speaks_ipv6():
        raise MusterError(f"The nodes share only IPv6, and the Open MPI in {mpi.prefix} was built without it.")
    ranks = sum(member["ranks"] for member in members)
    return [
        *(str(mpi.mpirun), "--allow-run-as-root", "--bind-to", "none", "--wdir", "/"),
        *("--hostfile", str(folder / "hostfile"), "-np", str(ranks)),
        *("bash", "-c", 'exec bash "$MUSTER_WORKDIR/rank.sh"'),  # the folder differs from node to node
    ]


def read_nccl_logs(folder: Path) -> tuple[Transport, str]:
    """The network that this node's ranks chose, and their warnings."""
    lines = [line for log in sorted(folder.glob("nccl-*.log")) for line in log.read_text(errors="replace").splitlines()]
    warnings = [line for line in lines if "NCCL WARN" in line]
    return nccl_transport(lines), "\n".join(warnings[:40])
