"""The ofed role on lab hosts. Its molecule scenario covers the installing."""

import pytest
from support import hardware
from support.inventories import write_inventory


@pytest.fixture
def lab(make_lab):
    return make_lab(2)


def ofed(lab, variables=None, **options):
    play = lab.dir / "play.yml"
    play.write_text("- {hosts: cluster, gather_facts: false, roles: [muster.cluster.ofed]}")
    return lab.playbook(play, variables, **options)


def test_nodes_without_rdma_pass_quietly(lab):
    result = ofed(lab)
    assert result.returncode == 0, result.stdout
    assert "node-0 and node-1: no RDMA hardware." in result.stdout
    assert [word for word in ("WARNING", "skipping", "changed:") if word in result.stdout] == []


def test_a_port_that_went_down_after_the_inventory_was_cached_fails_a_gpu_node(lab, tmp_path):
    for host in lab.hosts:
        host.mount(hardware.write_sysfs(tmp_path / host.name, hardware.rails()), "/sys/class/infiniband")
    cache = {"cache": True, "cache_plugin": "ansible.builtin.jsonfile", "cache_connection": str(tmp_path / "cache")}
    inventory = write_inventory(lab.dir, source="hosts", hosts="node-[0-1]", ssh_args=f"-F {lab.ssh_config}", **cache)
    result = ofed(lab, inventory=inventory)
    assert (result.returncode, "is Down" in result.stdout) == (0, False), result.stdout

    hardware.write_sysfs(tmp_path / "node-1", hardware.rails(mlx5_4={"state": "DOWN"}))
    lab.hosts[1].install("nvidia-smi", hardware.nvidia_smi())
    result = ofed(lab, inventory=inventory)
    assert result.returncode != 0
    assert "node-1: mlx5_4 port 1 is Down (Polling); peers have 8 active ports (ib_port_state)" in result.stdout
    assert "node-0: mlx5" not in result.stdout


def test_check_mode_says_what_it_would_install_but_not_over_a_vendors_stack(lab):
    lab.hosts[1].install("ofed_info", "#!/bin/sh\n")
    result = ofed(lab, {"ofed_install": True, "ofed_packages": ["dpkg", "not-there"]}, args=["--check"])
    assert result.returncode == 0, result.stdout
    assert "node-0 would get not-there." in result.stdout
    assert "node-1 has MLNX_OFED or DOCA" in result.stdout
