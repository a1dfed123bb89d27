"""All-reduce tests, through torch or through nccl-tests."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from ..common.errors import MusterError
from ..common.files import write_atomic
from ..diagnosis.transport import Transport, nccl_transport
from ..mpi import access, mpirun
from ..mpi.installs import find_mpi
from .builds import run_environment
from .peers import free_port
from .runner import MARKER, TestRunner


def key_tag(node: str) -> str:
    return f"benchmark/{node}"


def run_torch(runner: TestRunner) -> None:
    members, place = runner.test["members"], runner.group.place
    script = runner.folder / "all_reduce.py"
    script.write_text(runner.config["script"])
    group = {
        "MASTER_ADDR": members[0]["address"],
        "MASTER_PORT": str(runner.group.all_gather(free_port() if runner.group.is_leader else None)[0]),
        "WORLD_SIZE": str(sum(member["ranks"] for member in members)),
        "OMP_NUM_THREADS": "1",
    }
    first = sum(member["ranks"] for member in members[:place])
    argv = [runner.config["python"], "-u", str(script), runner.config["backend"], *map(str, runner.test["sizes"])]
    runner.attend(
        [
            runner.start(f"rank {first + local}", argv, {**group, "RANK": str(first + local), "LOCAL_RANK": str(local)})
            for local in range(members[place]["ranks"])
        ]
    )
    runner.group.all_gather()


def run_nccl_tests(runner: TestRunner) -> None:
    build, members, sizes = runner.config["build"], runner.test["members"], runner.test["sizes"]
    assert build
    mpi = find_mpi(build["mpi_home"])
    env = run_environment(mpi, build["libraries"], {**os.environ, **runner.env})
    argv = [build["program"], "-b", str(sizes[0]), "-e", str(sizes[-1]), "-f", "4", "-c", "1"]
    if len(members) == 1:
        runner.attend([runner.start("rank 0", [*argv, "-g", str(members[0]["ranks"])], {**env, **mpirun.ALONE})])
        return

    if problem := runner.orders["cannot_mpirun"]:
        raise MusterError(problem)
    script = runner.folder / "rank.sh"
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in {**runner.env, **env}.items())
    text = f"#!/bin/bash\nulimit -S -n hard -l hard\n{exports}exec {shlex.join([*argv, '-g', '1'])}\n"
    write_atomic(script, text, 0o700)
    tag = key_tag(runner.orders["node"])
    try:
        if runner.orders["public_key"]:
            access.admit(runner.orders["public_key"], tag)
        parts = runner.group.all_gather([[str(script)], {MARKER: runner.env[MARKER]}])
        if runner.group.is_leader:
            if mpi is None:
                raise MusterError("mpirun was not found")
            logins = [None, *runner.orders["logins"]]
            hosts = [
                mpirun.Host(member["address"], member["interface"], member["ranks"], login, *part)
                for member, login, part in zip(members, logins, parts)
            ]
            runner.attend([runner.start("rank 0", *mpirun.prepare(mpi, hosts, runner.round_folder, os.environ))])
        runner.group.all_gather()
    finally:
        access.revoke(tag)


def nccl_logs(folder: Path) -> tuple[Transport, str]:
    """The network that this node's ranks chose, and their warnings."""
    lines = [line for log in sorted(folder.glob("nccl-*.log")) for line in log.read_text(errors="replace").splitlines()]
    return nccl_transport(lines), "\n".join([line for line in lines if "NCCL WARN" in line][:40])
