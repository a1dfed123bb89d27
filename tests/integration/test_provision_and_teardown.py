"""provision.yml and teardown.yml, with lab hosts behind the providers' stand-ins."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from lab.machine import make_key
from support import ROOT, crusoe, dstack, elice, eventually, sfcompute
from support.api_server import Reply
from support.inventories import list_inventory, write_inventory

CLOUD = ROOT / "inventories/cloud"
FLEET = """type: fleet
name: crusoe-fleet
nodes: 2
placement: cluster
backends: [{backend}]
resources:
  gpu: A100:80GB:8
"""


@pytest.fixture
def lab(make_lab):
    """The user's key opens no host until a start-up script has put it there."""
    lab = make_lab(2)
    (lab.home / ".ssh").mkdir(exist_ok=True)
    make_key(lab.home / ".ssh/id_ed25519")
    return lab


def serve(lab, kind):
    with lab.controller_network():
        return kind()


def boot(lab, name, script):
    host = lab.hosts[int(name.rpartition("-")[2])]
    assert host.run(["bash", "-c", script]).returncode == 0
    return host


def output_of(result, succeeds=True):
    assert (result.returncode == 0) == succeeds, result.stdout
    return " ".join(result.stdout.split())


@pytest.mark.slow
def test_provision_train_sample_fetch_and_teardown_on_sf_compute(lab, torch_env):
    def start(instance, script):
        host = boot(lab, instance["name"], script)
        return sfcompute.ssh_details(host.address, host_key=host.host_key)

    with serve(lab, sfcompute.SfComputeApi) as api:
        api.boot, api.delay = start, 0.2

        def play(name, *args, **variables):
            return lab.playbook(name, variables, args, CLOUD, api.env)

        unasked = output_of(play("provision", provision_max_price=20), succeeds=False)
        assert "Total: at most $" in unasked
        assert "provision_confirm=true" in unasked
        assert (api.partitions, api.pools) == ([], [])

        up = output_of(play("provision", "-vvv", provision_max_price=20, provision_confirm=True))
        assert up.index("Total: at most $") < up.index("[1/4] Create the InfiniBand partition")
        assert "Ready: training-0 and training-1." in up
        assert sfcompute.TOKEN not in up
        assert up.count("WARNING") == 1  # Ansible's own, of an inventory without hosts

        output_of(play("train", train_workload="smoke", smoke_steps=20, launch_venv=torch_env, launch_name="story"))
        record = json.loads((lab.dir / "runs/story/run.json").read_text())
        assert (record["state"], record["world_size"]) == ("succeeded", 2)
        assert "From story:" in output_of(play("sample", sample_length=20))

        preview = output_of(play("teardown", "--check", teardown_confirm=True))
        assert "The newest checkpoint of story was never fetched" in preview
        assert "Terminate training-0 and training-1" in preview
        assert [item["state"] for item in api.instances] == ["running"] * 2

        output_of(play("fetch"))
        assert any(path.is_file() for path in (lab.dir / "runs/story/files").rglob("*"))
        down = output_of(play("teardown", teardown_confirm=True))
        assert "paid node-hours" in down
        assert "WARNING" not in down
        assert (api.instances, api.partitions, len(api.orders)) == ([], [], 1)


def test_the_guides_fleet_file_on_crusoe(lab):
    (lab.dir / "fleet.yml").write_text(FLEET.format(backend="crusoe"))
    variables = {"group_vars/cluster.yml": {"provision_fleet": "fleet.yml", "ansible_user": "root"}}
    inventory = write_inventory(lab.dir, variables, source="crusoe", partition="training")
    with serve(lab, crusoe.CrusoeApi) as api:
        api.boot = lambda body: boot(lab, body["name"], body["startup_script"]).address
        preview = output_of(lab.playbook("provision", {"provision_confirm": True}, ["--check"], inventory, api.env))
        assert f"gives no price. The project research is billed for 2 x {crusoe.A100} in us-east1-a" in preview
        assert {request.method for request in api.requests} == {"GET"}

        # The question needs a terminal that controls the play.
        keyboard, terminal = pty.openpty()
        command = ["setsid", "--ctty", "--wait", "ansible-playbook", "muster.cluster.provision", "-i", inventory]
        with open(lab.dir / "screen", "w") as screen:
            play = lab.popen(command, api.env, stdin=terminal, stdout=screen, stderr=subprocess.STDOUT)

        def answered():
            if "Type yes" in (lab.dir / "screen").read_text():
                os.write(keyboard, b"yes\r")  # again and again, since Ansible drops what is typed before it listens
            return api.partitions or play.poll() is not None

        eventually(answered, "the question")
        assert play.wait(timeout=180) == 0, (lab.dir / "screen").read_text()
        os.close(keyboard)
        os.close(terminal)
        assert [(vm["name"], vm["type"]) for vm in api.vms] == [(f"training-{n}", crusoe.A100) for n in (0, 1)]

        api.vms[1]["network_interfaces"][0]["ips"][0]["public_ipv4"]["address"] = "127.0.0.1"  # where no sshd listens
        assert "--limit" in output_of(
            lab.playbook("teardown", {}, ["--limit", "training-0"], inventory, api.env), False
        )
        down = output_of(lab.playbook("teardown", {"teardown_confirm": True}, (), inventory, api.env))
        assert down.index("training-1 could not be asked for checkpoints") < down.index("To do:")
        assert (api.vms, api.partitions) == ([], [])


def test_a_virtual_cluster_starts_and_its_refused_login_is_explained(lab):
    with serve(lab, elice.EliceApi) as api:
        api.add_cluster("training", {host.name: host.address for host in lab.hosts}, username="root")
        play = lab.start_playbook("provision", {"provision_confirm": True}, (), ROOT / "inventories/elice", api.env)
        eventually(lambda: "ssh-copy-id" in play.log.read_text() or play.poll() is not None, "the advice")
        for host in lab.hosts:
            (host.home / ".ssh").mkdir(exist_ok=True)
            shutil.copy(lab.home / ".ssh/id_ed25519.pub", host.home / ".ssh/authorized_keys")
        assert play.wait(timeout=180) == 0, play.log.read_text()
        assert "waiting for SSH: Could not probe node-0 and node-1: the login was refused" in play.log.read_text()
        assert [vm["infiniband"] for vm in api.tables[elice.VM]] == [True, True]


@pytest.mark.slow
def test_a_virtual_cluster_is_built_and_a_teardown_that_leaves_a_vm_fails(lab):
    inventory = write_inventory(lab.dir, source="elice", cluster="training", user="root")
    with serve(lab, elice.EliceApi) as api:
        api.boot = lambda vm: boot(lab, vm["name"], vm["on_init_script"])
        api.address_of = lambda vm: lab.hosts[int(vm["name"][-1])].address
        variables = {"provision_type": elice.H100, "provision_confirm": True}
        up = output_of(lab.playbook("provision", variables, ["-vvv"], inventory, api.env))
        assert up.index("at 86,400 won per hour") < up.index("[1/") < up.index("Ready: training-0 and training-1.")
        first, second = api.tables[elice.VM]
        assert (first["infiniband"], second["infiniband"], first["password"] in up) == (True, True, False)

        api.fail(f"DELETE .*/{api.live(elice.VM, first)[0]['id']}$", elice.error(400, "Stuck"))
        failed = output_of(lab.playbook("teardown", {"teardown_confirm": True}, (), inventory, api.env), False)
        assert "Still billed: training-0 (started)." in failed
        assert ("The cluster is down" in failed, api.live(elice.VM, second)) == (False, [])
        down = output_of(lab.playbook("teardown", {"teardown_confirm": True}, (), inventory, api.env))
        assert down.index("The cluster is down") < down.index("the disk training-0-disk")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "options", "is_accepted"),
    [
        ({"host_vars/a-0.yml": {"ansible_host": "127.0.0.1"}}, {}, False),
        ({"host_vars/a-1.yml": {"ansible_host": "127.0.0.1"}}, {}, True),
        ({}, {"compose": {"ansible_host": "muster_instance.private_ip"}}, True),
    ],
)
def test_check_refuses_a_vm_without_any_address(lab, files, options, is_accepted):
    inventory = write_inventory(lab.dir, files, source="elice", cluster="a", probe=False, **options)
    with serve(lab, elice.EliceApi) as api:
        api.add_cluster("a", {"a-0": lab.hosts[0].address, "a-1": None})
        said = output_of(lab.playbook("provision", {}, ["--check"], inventory, api.env), is_accepted)
        assert ("Start a-0 and a-1" if is_accepted else "no public IP and no ansible_host for a-1") in said


@pytest.mark.slow
@pytest.mark.parametrize(("playbook", "route"), [("provision", "POST .*/instances"), ("teardown", "DELETE .*")])
def test_a_user_who_interrupts_has_been_told_what_costs_money(lab, playbook, route):
    inventory = write_inventory(lab.dir, source="crusoe", partition="training", probe=False)
    variables = {f"{playbook}_confirm": True, "provision_type": crusoe.H100}
    with serve(lab, crusoe.CrusoeApi) as api:
        api.add_vm("training-0", api.add_partition()["id"], lab.hosts[0].address)
        api.fail(route, api.error(429, Retry_After="100"))
        play = lab.start_playbook(playbook, variables, (), inventory, api.env)
        waiting = "Waiting 100 s for the rate limit of Crusoe."
        eventually(lambda: waiting in play.log.read_text() or play.poll() is not None, "the wait")
        play.send_signal(signal.SIGINT)
        play.wait(timeout=60)
        said = play.log.read_text()
        assert waiting in said
        assert re.search(r"If you interrupt this: .*cost money.*: .*teardown", said.partition(waiting)[0])


def test_dstack_fleets(lab):
    inventory, addresses = ROOT / "inventories/dstack", [host.address for host in lab.hosts]
    with serve(lab, dstack.DstackApi) as api:
        fleet = api.add_fleet("training", addresses, backend="vultr", env={"HF_TOKEN": "hush"})
        refused = list_inventory(lab, inventory, env=api.env)
        assert "the login was refused. dstack gives a cloud fleet's VMs the project's key alone" in refused.said

        login = {"user": "root", "identity_file": str(lab.identity)}
        behind = {"hostname": lab.hosts[1].fabric_address, "proxy_jump": {"hostname": addresses[0], **login}}
        fleet["instances"][1]["hostname"] = behind["hostname"]
        shutil.copy(lab.known_hosts, lab.home / ".ssh/known_hosts")  # for the jump host
        ssh = {**login, "hosts": [addresses[0], behind]}
        fleet["spec"]["configuration"]["ssh_config"] = ssh
        found = list_inventory(lab, inventory, env=api.env)
        assert (found.said, found.column("gpu_count")) == ("", {"training-0": 0, "training-1": 0})
        assert "hush" not in str(found)

        (lab.dir / "cmk.yml").write_text(FLEET.format(backend="kubernetes"))
        result = lab.playbook("provision", {"provision_fleet": "cmk.yml"}, (), inventory, api.env)
        assert "A Kubernetes fleet rents nothing" in output_of(result, succeeds=False)


def test_an_inventory_without_a_provider_is_refused(lab):
    assert "The inventory names no provider" in output_of(lab.playbook("teardown"), succeeds=False)


def export(lab, inventory, env):
    """Sync an inventory as AWX does: export it elsewhere, and return a script that prints the export."""
    folder = Path(tempfile.mkdtemp(dir=lab.dir))
    command = ["ansible-inventory", "-i", inventory, "--list", "--export", "--output", folder / "export.json"]
    output_of(lab.run(command, env))
    shutil.rmtree(lab.home / ".ansible/muster", ignore_errors=True)  # the job's container lacks the known_hosts file
    (folder / "hosts").write_text(f"#!/bin/sh\ncat {folder}/export.json\n")
    (folder / "hosts").chmod(0o755)
    return folder / "hosts", (folder / "export.json").read_text()


def test_provision_and_teardown_from_an_exported_inventory(lab):
    def start(instance, script):
        host = boot(lab, instance["name"], script)
        return sfcompute.ssh_details(host.address, host_key=host.host_key)

    variables = {"group_vars/cluster.yml": {"provision_max_price": 20, "provision_confirm": True}}
    source = write_inventory(lab.dir, variables, source="sfcompute", partition="training", user="root")
    with serve(lab, sfcompute.SfComputeApi) as api:
        api.boot, api.delay = start, 0.2
        env = api.env | {"ANSIBLE_SSH_ARGS": "-o ControlMaster=no"}  # an open connection would hide a missing host key
        empty, exported_empty = export(lab, source, env)
        assert json.loads(exported_empty)["_meta"]["hostvars"] == {}
        up = output_of(lab.playbook("provision", {}, (), empty, env))
        assert "Ready: training-0 and training-1." in up
        assert "Sync or export it again" in up

        running, exported_running = export(lab, source, env)
        assert sfcompute.TOKEN not in exported_empty + exported_running
        api.hold_back(600)
        late = lab.playbook("teardown", {"teardown_confirm": True, "teardown_timeout": 1}, (), running, env)
        late = output_of(late, succeeds=False)
        assert "after 1 s (teardown_timeout)" in late
        assert "may still cost money" in late
        assert "could not be asked" not in late

        api.catch_up(fully=True)
        assert "The cluster is down" in output_of(lab.playbook("teardown", {"teardown_confirm": True}, (), empty, env))
        assert (api.instances, api.partitions) == ([], [])


def test_provision_replaces_the_stale_login_variables_of_an_export(lab):
    """At the export, one VM is stopped and the other has an address that it then loses."""
    shutil.copy(lab.identity, lab.home / ".ssh/id_ed25519")
    (lab.home / ".ssh/id_ed25519.pub").unlink()
    source = write_inventory(lab.dir, source="crusoe", partition="training", user="root", probe=False)
    with serve(lab, crusoe.CrusoeApi) as api:
        partition = api.add_partition()["id"]
        api.add_vm("training-0", partition, lab.hosts[0].address, state="STATE_STOPPED")
        moved = api.add_vm("training-1", partition, "127.0.0.1")
        inventory, exported = export(lab, source, api.env)
        assert "muster_unavailable" in exported
        assert crusoe.SECRET not in exported
        assert crusoe.KEY_ID not in exported
        moved["network_interfaces"][0]["ips"][0]["public_ipv4"]["address"] = lab.hosts[1].address
        variables = {"provision_confirm": True, "provision_timeout": 30}
        assert "Ready: training-0 and training-1." in output_of(
            lab.playbook("provision", variables, (), inventory, api.env)
        )


def test_teardown_works_when_the_inventory_cannot_list_the_nodes(lab):
    with serve(lab, sfcompute.SfComputeApi) as api:
        api.add_partition()
        api.add_instance("training-0", lab.hosts[0].address)
        api.fail("/ssh", Reply(body={"hostname": ["a list"]}))
        down = output_of(lab.playbook("teardown", {"teardown_confirm": True}, (), CLOUD, api.env))
        assert "`hostname` is a list, but must be a string" in down
        assert (api.instances, api.partitions) == ([], [])
