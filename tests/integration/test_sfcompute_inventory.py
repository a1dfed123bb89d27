"""inventories/cloud, against a stand-in API that lists lab hosts."""

import pytest
from support import ROOT
from support.inventories import list_inventory, write_inventory
from support.sfcompute import TOKEN, serving_lab

CLOUD = ROOT / "inventories/cloud"

# A connection that is still open would hide what a new one finds.
FRESH_CONNECTIONS = {"ANSIBLE_SSH_ARGS": "-o ControlMaster=no"}


@pytest.fixture
def lab(make_lab):
    return make_lab(2)


@pytest.fixture
def api(lab):
    with serving_lab(lab) as running:
        running.env |= FRESH_CONNECTIONS
        yield running


def cloud(lab, files=None, **options):
    return write_inventory(lab.dir, files, source="sfcompute", partition="training", user="root", **options)


def ofed(lab, api, *args, **env):
    play = lab.dir / "play.yml"
    play.write_text(
        """- {hosts: "{{ query('muster.cluster.cluster') }}", gather_facts: no, roles: [muster.cluster.ofed]}"""
    )
    return lab.playbook(play, args=args, inventory=CLOUD, env=api.env | env)


def test_the_guides_partition_needs_only_a_token(lab, api):
    api.instances[0]["tags"] = {"note": "{{ 6 * 7 }}"}
    found = list_inventory(lab, CLOUD, env=api.env)
    assert found.said == ""
    assert found.column("fabric_address") == {host.name: host.fabric_address for host in lab.hosts}
    tags = lab.run(["ansible", "node-0", "-i", CLOUD, "-m", "debug", "-a", "var=muster_instance.tags"], api.env)
    assert "{{ 6 * 7 }}" in tags.stdout
    assert not (lab.home / ".ssh/known_hosts").exists()


def test_a_host_key_that_is_not_the_apis_is_refused_unless_the_user_has_their_own_file(lab, api):
    first, second = api.ssh.values()
    first["host_keys"] = second["host_keys"]
    found = list_inventory(lab, CLOUD, env=api.env)
    assert "node-0: the host key is not the expected one" in found.said
    assert found.column("gpu_count") == {"node-0": None, "node-1": 0}
    assert list_inventory(lab, cloud(lab, ssh_args=f"-F {lab.ssh_config}"), env=api.env).said == ""


def test_without_keys_from_the_api_they_are_learnt_for_each_instance(lab, api):
    first, second = api.ssh.values()
    first["host_keys"] = second["host_keys"] = []
    inventory = cloud(lab, {"group_vars/all.yml": {"ansible_ssh_common_args": "-4"}})
    assert list_inventory(lab, inventory, env=api.env).said == ""
    # Both names now lead to the other machine, but only node-0 is a new instance.
    api.instances.pop(0)
    api.add_instance("node-0", lab.hosts[1].address)
    second["hostname"] = lab.hosts[0].address
    found = list_inventory(lab, inventory, env=api.env)
    assert "Could not probe node-1: the host key is not the expected one" in found.said
    assert found.hosts["node-0"]["fabric_interface"] == "fab1"


def test_a_booting_node_stays_in_the_cluster_and_fails_a_play(lab, api):
    api.add_instance("node-2")
    result = ofed(lab, api, "-vvv")
    assert result.returncode != 0
    assert "Cannot log in to node-2" in result.stdout
    assert "node-0 and node-1: no RDMA hardware" in result.stdout
    assert TOKEN not in result.stdout


def test_no_token_or_no_instances_is_never_a_success(lab, api):
    result = ofed(lab, api, SF_API_KEY=None)
    assert (result.returncode != 0, "sf tokens create" in result.stdout) == (True, True)
    api.instances.clear()
    result = ofed(lab, api)
    assert (result.returncode != 0, "muster.cluster.provision" in result.stdout) == (True, True)


def test_only_a_whole_cluster_is_cached_and_without_the_token(lab, api):
    cache = lab.dir / "cache"
    inventory = cloud(lab, cache=True, cache_plugin="ansible.builtin.jsonfile", cache_connection=str(cache))
    booting = api.ssh.popitem()
    assert "no SSH address yet" in list_inventory(lab, inventory, env=api.env).hosts["node-1"]["muster_unavailable"]
    api.ssh.update([booting])
    whole = list_inventory(lab, inventory, env=api.env)
    assert whole.column("fabric_interface") == {"node-0": "fab0", "node-1": "fab1"}
    [stored] = cache.iterdir()
    assert TOKEN not in stored.read_text() + str(whole.hosts)

    api.requests.clear()
    lab.hosts[1].unplug()
    assert list_inventory(lab, inventory, env=api.env) == whole
    assert api.requests == []
    api.instances.pop()
    assert list(list_inventory(lab, inventory, "--flush-cache", env=api.env).hosts) == ["node-0"]
