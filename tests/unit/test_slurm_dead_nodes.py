"""Which releases of Slurm must mark a dead node down before a requeue."""

import socket

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.slurm.dead_nodes import to_wait_for

SCONTROL = """#!/bin/sh
case "$*" in
"show config") echo "SLURM_VERSION           = {version}
SlurmdPort              = {open}
SlurmdTimeout           = {timeout} sec" ;;
*" node alive") echo "NodeName=alive NodeAddr=127.0.0.1" ;;
*) echo "NodeName=alive NodeAddr=127.0.0.1"; echo "NodeName=dead NodeAddr=127.0.0.1 Port={closed}" ;;
esac
"""


@pytest.mark.parametrize(
    ("version", "timeout", "suspects", "expected"),
    [
        ("21.08.5", 300, ["alive", "dead"], (["dead"], 600)),
        ("23.02.1", 30, ["alive", "dead"], (["dead"], 60)),
        ("23.02.2", 300, ["alive", "dead"], None),
        ("26.05.0-0rc1", 300, ["alive", "dead"], None),
        ("22.05.8", 0, ["alive", "dead"], None),
        ("22.05.8", 300, ["alive"], None),
        ("22.05.8", 300, [], None),
    ],
)
def test_only_an_old_slurm_s_unreachable_nodes_are_waited_for(
    tmp_path, monkeypatch, version, timeout, suspects, expected
):
    with socket.create_server(("127.0.0.1", 0)) as listening, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ports = {"open": listening.getsockname()[1], "closed": closed.getsockname()[1]}
        (tmp_path / "scontrol").write_text(SCONTROL.format(version=version, timeout=timeout, **ports))
        (tmp_path / "scontrol").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        assert to_wait_for(suspects) == expected
