"""Test what a benchmark reads from a node, and how its agents connect."""

import asyncio
import socket

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.benchmark import topology
from ansible_collections.muster.cluster.plugins.module_utils.benchmark.peers import (
    PeerGroup,
    PeerUnavailable,
    connect_peers,
)
from ansible_collections.muster.cluster.plugins.module_utils.common.ports import listen
from ansible_collections.muster.cluster.plugins.module_utils.mpi import installs
from ansible_collections.muster.cluster.plugins.module_utils.rpc import protocol


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755)


def test_only_roce_v2_gids_are_chosen(tmp_path, monkeypatch):
    gids = ["fe80::1", "fe80::1", "::ffff:10.0.0.1", "::ffff:10.0.0.1", "fd00::1", "fd00::1", "::", "::"]
    files = {"link_layer": "Ethernet"}
    for index, gid in enumerate(gids):
        files |= {f"gids/{index}": gid, f"gid_attrs/types/{index}": "RoCE v2" if index % 2 else "IB/RoCE v1"}
    write(tmp_path / "mlx5_0/ports/1", files)
    monkeypatch.setattr(topology, "DEVICES", tmp_path)
    assert topology.roce_gids("mlx5_0", "1") == {"link-local": 1, "ipv4": 3, "ipv6": 5}


def test_an_adapter_gets_the_gpu_on_its_own_pci_switch(tmp_path, monkeypatch):
    places = {"0000:1a:00.0": "a/gpu", "0000:9b:00.0": "b/gpu", "mlx5_0/device": "b/nic", "mlx5_1/device": "c/nic"}
    for link, target in places.items():
        (tmp_path / link).parent.mkdir(exist_ok=True)
        (tmp_path / link).symlink_to(tmp_path / "tree" / target)
    gpus = ["0000:1a:00.0", "0000:9b:00.0"]
    monkeypatch.setattr(topology, "DEVICES", tmp_path)
    monkeypatch.setattr(topology.pci, "DEVICES", tmp_path)
    assert [topology.nearest_gpu("mlx5_0", rail, gpus) for rail in (0, 1)] == [1, 1]
    assert [topology.nearest_gpu("mlx5_1", rail, gpus) for rail in (0, 1)] == [0, 1]
    assert topology.nearest_gpu("mlx5_0", 0, gpus, data_direct=tmp_path / "tree/a/direct") == 0


def test_hpcx_is_found_off_the_path_and_gets_its_libraries(tmp_path, monkeypatch):
    hpcx = tmp_path / "hpcx-v2.21"
    write(hpcx, {"ompi/bin/mpirun": "", "ompi/lib/libmpi.so": "", "ucx/lib/libucp.so": ""})
    write(hpcx, {"ompi/bin/ompi_info": "#!/bin/sh\necho '    IPv6 support: no'\n"})
    assert not installs.find_mpi(str(hpcx)).speaks_ipv6()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(installs, "SEARCH_PATHS", [f"{tmp_path}/hpcx*/ompi"])
    assert installs.find_mpi().environment({"PATH": "/bin"}) == {
        "OPAL_PREFIX": f"{hpcx}/ompi",
        "PATH": f"{hpcx}/ompi/bin:/bin",
        "LD_LIBRARY_PATH": f"{hpcx}/ompi/lib:{hpcx}/ucx/lib",
    }


async def connect(names, before=None):
    """A connected group for each name, all on loopback. `before` runs while the leader waits for its peers."""
    listeners = [listen("127.0.0.1") for _ in names]
    address, port = listeners[0].getsockname()
    test = {"id": 0, "members": [{"name": name, "address": address, "port": port} for name in names]}
    groups = [PeerGroup(test, name) for name in names]
    leader, *others = (
        connect_peers(listener, [group], "token", lambda: False)
        for listener, group in zip(listeners, groups, strict=True)
    )
    waiting = asyncio.ensure_future(leader)
    if before:
        await before(address, port)
    await asyncio.gather(waiting, *others)
    return groups


def test_a_caller_without_the_token_takes_no_members_place():
    async def call_without_the_token(address, port):
        with socket.create_connection((address, port)) as other_program:
            other_program.sendall(b"GET / HTTP/1.1\n")
        with pytest.raises(protocol.CONNECTION_ERRORS):
            await protocol.dial(address, port, "an earlier round's token", "0/b", 30)

    async def main():
        leader, member = await connect("ab", before=call_without_the_token)
        values = await asyncio.gather(leader.all_gather("from a"), member.all_gather("from b"))
        assert values == [["from a", "from b"]] * 2
        await asyncio.gather(leader.close(), member.close())

    asyncio.run(main())


def test_a_failure_counts_until_the_next_barrier_and_a_lost_member_is_named():
    async def main():
        groups = leader, second, third = await connect("abc")
        second.report_failure()
        while not leader.peer_failed():
            await asyncio.sleep(0.01)
        third.report_failure()  # it arrives after the leader's programs have ended
        await asyncio.gather(*(group.all_gather() for group in groups))
        assert not leader.peer_failed()

        await second.close()
        with pytest.raises(PeerUnavailable, match="b closed the connection"):
            await leader.all_gather()
        await asyncio.gather(leader.close(), third.close())

    asyncio.run(main())
