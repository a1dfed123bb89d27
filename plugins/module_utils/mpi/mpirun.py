"""The command line of mpirun, and the files that it reads."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..common.errors import MusterError
from ..common.files import write_atomic
from .access import KEY, Login
from .installs import MpiInstall

# MPI only introduces the ranks to each other. Kept to TCP, it leaves the RDMA devices to NCCL and cannot fail on them.
_QUIET = {"pml": "ob1", "coll": "^hcoll,ucc"}

# For a program that is linked to MPI and started without mpirun.
ALONE = {f"OMPI_MCA_{name}": value for name, value in {**_QUIET, "btl": "self", "ess_singleton_isolated": "1"}.items()}

_SSH = """#!/bin/sh
[ "$1" = -x ] && shift
host=$1
shift
case $host in
{cases}
esac
cd {folder} && exec {ssh} -F ssh_config "$host" "$marks" "$@"
"""


class Host(NamedTuple):
    address: str
    interface: str
    slots: int
    login: Login | None  # None for the node that runs mpirun
    command: Sequence[str]  # what each of its ranks runs
    marks: Mapping[str, str]  # variables for MPI's daemon there, by which that node can find it and end it


def prepare(
    mpi: MpiInstall, hosts: Sequence[Host], folder: Path, base: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The command that starts ranks in the order of `hosts`, and what to add to the environment `base` for it.

    `folder` holds the key from `access.make_key`, and gets the hostfile and SSH's settings.
    """
    if any(":" in host.address for host in hosts) and not mpi.speaks_ipv6():
        raise MusterError(f"The nodes share only IPv6, and the Open MPI in {mpi.prefix} was built without it.")
    # Names of our own: Open MPI takes no IPv6 address for a host, and nodes often cannot resolve each other's names.
    names = [f"muster-peer-{index}" if host.login else "localhost" for index, host in enumerate(hosts)]
    write_atomic(folder / "hostfile", "".join(f"{name} slots={host.slots}\n" for name, host in zip(names, hosts)))
    _write_ssh(folder, dict(zip(names, hosts)))
    interfaces = ",".join(dict.fromkeys(host.interface for host in hosts))
    parameters = {
        **_QUIET,
        "btl": "tcp,self",
        "oob_tcp_if_include": interfaces,
        "plm_rsh_no_tree_spawn": "1",  # only this node has the key
        "routed": "direct",
    }
    argv = [str(mpi.mpirun), "--allow-run-as-root", "--bind-to", "none", "--hostfile", str(folder / "hostfile")]
    argv += [word for name, value in parameters.items() for word in ("--mca", name, value)]
    for name, host in zip(names, hosts):
        argv += ["-np", str(host.slots), "--host", f"{name}:{host.slots}", "--wdir", "/"]
        # Unlike the daemons, ranks give up TCP altogether at the name of an interface that they lack.
        argv += ["env", f"OMPI_MCA_btl_tcp_if_include={host.interface}", *host.command, ":"]
    env = mpi.environment(base)
    return argv[:-1], {**env, "PATH": f"{folder / 'bin'}:{env.get('PATH') or base['PATH']}"}


def _write_ssh(folder: Path, hosts: Mapping[str, Host]) -> None:
    """An `ssh` to put first on the PATH. Open MPI's own setting for it cannot hold a path with a space."""
    ssh = shutil.which("ssh")
    if ssh is None:
        raise MusterError("mpirun needs ssh on this node. Install openssh-client.")
    config, known, cases = [], [], []
    for name, host in hosts.items():
        if login := host.login:
            config += [f"Host {name}", f"  HostName {host.address}", f"  HostKeyAlias {name}"]
            config += [f"  User {login['user']}", f"  Port {login['port']}"]
            known += [f"{name} {key}" for key in login["host_keys"]]
            exports = "".join(f"export {key}={shlex.quote(value)}; " for key, value in host.marks.items())
            cases.append(f"{name}) marks={shlex.quote(exports)} ;;")
    config += ["Host *", f"  IdentityFile ./{KEY}", "  IdentitiesOnly yes", "  UserKnownHostsFile ./known_hosts"]
    config += ["  StrictHostKeyChecking yes", "  BatchMode yes", "  ConnectTimeout 30", "  ServerAliveInterval 15"]
    write_atomic(folder / "ssh_config", "\n".join([*config, ""]))
    write_atomic(folder / "known_hosts", "\n".join([*known, ""]))
    script = _SSH.format(cases="\n".join(cases), folder=shlex.quote(str(folder)), ssh=shlex.quote(ssh))
    write_atomic(folder / "bin" / "ssh", script, 0o700)
