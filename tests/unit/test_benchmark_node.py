"""What a benchmark reads of a node, and how its agents meet."""

import json
import socket
import threading

from ansible_collections.muster.cluster.plugins.module_utils.benchmark import peers, topology
from ansible_collections.muster.cluster.plugins.module_utils.common.ports import listen
from ansible_collections.muster.cluster.plugins.module_utils.mpi import installs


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
    write(tmp_path, {"nvidia-smi": "#!/bin/sh\necho 00000000:1A:00.0; echo 00000000:9B:00.0\n"})
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(topology, "DEVICES", tmp_path)
    monkeypatch.setattr(topology, "PCI", tmp_path)
    assert [topology.nearest_gpu("mlx5_0", rail) for rail in (0, 1)] == [1, 1]
    assert [topology.nearest_gpu("mlx5_1", rail) for rail in (0, 1)] == [0, 1]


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


def test_a_caller_without_the_token_takes_no_members_place():
    listener = listen("127.0.0.1", 0)
    address, port = listener.getsockname()
    test = {"members": [{"name": name, "address": address, "port": port} for name in "ab"]}
    leader, member = peers.PeerGroup(test, "a"), peers.PeerGroup(test, "b")
    for greeting in (b"GET / HTTP/1.1\n", json.dumps({"proof": "old", "test": 0, "node": "b"}).encode() + b"\n"):
        with socket.create_connection((address, port)) as stranger:
            stranger.sendall(greeting)
    peers.connect_peers(listen("127.0.0.1", 0), {0: member}, "b", "token", lambda: False)
    peers.connect_peers(listener, {0: leader}, "a", "token", lambda: False)
    other = threading.Thread(target=member.all_gather, args=["from b"])
    other.start()
    assert leader.all_gather("from a") == ["from a", "from b"]
    other.join()
    leader.close()
    member.close()
