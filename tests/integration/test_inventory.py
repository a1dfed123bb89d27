"""The inventory plugin, against real sshd."""

import json

import pytest
from support import ROOT, hardware
from support.inventories import list_inventory, write_inventory

CLOSED_PORT = 2222


def lab_inventory(lab, files=None, **options):
    usual = {"source": "hosts", "hosts": [host.name for host in lab.hosts], "ssh_args": f"-F {lab.ssh_config}"}
    return write_inventory(lab.dir, files, **usual | options)


def logins(host):
    return (host.home.parent / "sshd.log").read_text().count("Accepted publickey")


def test_hosts_are_probed_ranked_and_grouped(make_lab, tmp_path):
    lab = make_lab(["node-10", "node-2"])
    ten, two = lab.hosts
    bond = hardware.adapter("mlx5_bond_0", rate=200, layer="Ethernet")
    (tmp_path / "type").write_text("32\n")
    for host in lab.hosts:
        host.mount(hardware.write_sysfs(tmp_path / host.name, [*hardware.rails(2), bond]), "/sys/class/infiniband")
        host.mount(tmp_path / "type", f"/sys/class/net/{host.fabric_interface}/type")
    ten.install("nvidia-smi", hardware.nvidia_smi(4))
    (two.home / ".bashrc").write_text("printf 'Welcome {\"to\": '; echo noise >&2")
    inventory = lab_inventory(
        lab,
        compose={"own_name": "muster_facts.hostname"},
        groups={"first": "node_rank == 0"},
        keyed_groups=[{"key": "gpu_count | string", "prefix": "gpus"}],
        strict=True,
    )
    found = list_inventory(lab, inventory)
    assert found.said == ""
    expected = {"node_rank": 1, "fabric_interface": "fab0", "fabric_address": ten.fabric_address, "gpu_count": 4}
    expected |= {"fabric_kind": "ipoib", "ib_devices": ["mlx5_0", "mlx5_1"], "own_name": "node-10"}
    assert {name: found.hosts["node-10"][name] for name in expected} == expected
    assert found.groups["cluster"] == ["node-2", "node-10"]
    assert (found.groups["first"], found.groups["gpus_4"]) == (["node-2"], ["node-10"])


def test_a_play_shares_the_probes_connections(make_lab):
    lab = make_lab(2)
    result = lab.run(["ansible", "cluster", "-i", lab_inventory(lab, user="root"), "-m", "muster.cluster.probe"])
    assert result.returncode == 0, result.stdout
    assert [logins(host) for host in lab.hosts] == [1, 1]


@pytest.mark.parametrize("file", ["group_vars/all.yml", "a.yml", "z.yml", "z.ini", "group_vars/made.yml", None])
def test_the_users_values_win_wherever_they_are_set(lab, file):
    value = {"fabric_interface": "eth0", "gpu_count": 3}
    if file is None:
        files, args = {}, ["-e", json.dumps(value)]
    elif file.startswith("group_vars"):
        files, args = {file: value}, []
    elif file.endswith(".yml"):
        files, args = {file: {"cluster": {"vars": value}}}, []
    else:
        files, args = {file: "[all:vars]\nnic=eth0\nfabric_interface={{ nic }}\ngpu_count=3\n"}, []
    found = list_inventory(lab, lab_inventory(lab, files, groups={"made": "true"}), *args)
    assert found.column("fabric_address") == {host.name: host.address for host in lab.hosts}
    assert found.hosts["node-1"]["gpu_count"] == 3


def test_the_users_connection_settings_win_and_are_added_to(lab):
    files = {
        "group_vars/cluster.yml": {"ansible_user": "root", "ansible_port": 22},
        "host_vars/alias.yml": {"ansible_host": "{{ real }}", "real": "node-1", "ansible_ssh_common_args": "-4"},
    }
    found = list_inventory(lab, lab_inventory(lab, files, hosts=f"node-0:{CLOSED_PORT} alias", user="nobody"))
    assert found.said == ""
    assert found.column("fabric_interface") == {"alias": "fab1", "node-0": "fab0"}


def test_a_jump_host_and_a_composed_address(lab):
    inventory = lab_inventory(
        lab,
        hosts=["inner"],
        ssh_args=["-F", str(lab.ssh_config), "-J", "node-0"],
        compose={"ansible_host": repr(lab.hosts[1].fabric_address)},
    )
    found = list_inventory(lab, inventory)
    assert found.hosts["inner"]["fabric_address"] in (lab.hosts[1].address, lab.hosts[1].fabric_address), found.said


def test_source_inventory_takes_the_chosen_hosts_with_their_own_connections(lab):
    workers = {"hosts": {"node-0": None, "node-1": None}, "vars": {"ansible_ssh_common_args": f"-F {lab.ssh_config}"}}
    files = {"10-hosts.yml": {"workers": workers, "storage": {"hosts": {"nfs": None}}}}
    found = list_inventory(lab, write_inventory(lab.dir, files, source="inventory", hosts="workers"))
    assert found.groups["cluster"] == ["node-0", "node-1"]
    assert found.hosts["node-1"]["fabric_address"] == lab.hosts[1].fabric_address


def test_source_inventory_probes_over_other_connection_plugins(lab):
    inventory = write_inventory(lab.dir, source="inventory")
    found = list_inventory(lab, ROOT / "inventories/local", "-i", inventory)
    assert found.said == ""
    assert found.column("ib_devices") == {"local-0": [], "local-1": []}


def test_ranks_span_two_files(lab):
    second = {"plugin": "muster.cluster.nodes", "source": "hosts", "hosts": "n2", "probe": False}
    inventory = write_inventory(lab.dir, {"z.muster.yml": second}, source="hosts", hosts="n1,n3", probe=False)
    assert list_inventory(lab, inventory).column("node_rank") == {"n1": 0, "n2": 1, "n3": 2}


def test_nodes_that_cannot_be_probed_stay_and_each_cause_has_its_advice(make_lab):
    lab = make_lab(["good", "closed", "locked", "stranger", "hung"])
    (lab.hosts[4].home / ".bashrc").write_text("sleep 600")
    files = {"host_vars/stranger.yml": {"ansible_ssh_common_args": "-o UserKnownHostsFile=/dev/null"}}
    hosts = f"good closed:{CLOSED_PORT} no-such-user@locked stranger hung"
    options = {"probe_timeout": 6, "strict": True, "groups": {"cpu": "gpu_count == 0"}}
    found = list_inventory(lab, lab_inventory(lab, files, hosts=hosts, **options))
    assert (len(found.groups["cluster"]), found.groups["cpu"]) == (5, ["good"])
    assert "closed: the SSH port is closed. Check that the node is up" in found.said
    assert "locked: the login was refused. Check `user`" in found.said
    assert "stranger: the host key is not known. Log in once" in found.said
    assert "hung: no facts came within 6 s" in found.said


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"usr": "root"}, "Did you mean `user`?"),
        ({"partition": "training"}, "does not take `partition`"),
        ({"strict": True, "compose": {"x": "1 if node_rank == 0 else undefined_name"}}, "undefined_name"),
    ],
)
def test_a_source_that_fails_adds_no_hosts(lab, options, message):
    found = list_inventory(lab, lab_inventory(lab, **options))
    assert message in found.said
    assert found.hosts == {}


def test_a_file_with_another_name_is_told_to_be_renamed(lab):
    inventory = lab_inventory(lab)
    (inventory / "muster.yml").rename(inventory / "nodes.yml")
    found = list_inventory(lab, inventory)
    assert f"end in muster.yml. Rename {inventory}/nodes.yml" in found.said
    assert found.hosts == {}


def test_a_file_as_windows_saves_it(lab):
    text = (
        "\ufeffplugin: muster.cluster.nodes\r\nsource: hosts\r\nhosts: node-1, node-0, node-1\r\n"
        f'ssh_args: -F {lab.ssh_config}\r\nprobe_timeout: "60"\r\n'
    )
    found = list_inventory(lab, write_inventory(lab.dir, {"muster.yml": text}))
    assert found.column("fabric_interface") == {"node-0": "fab0", "node-1": "fab1"}
