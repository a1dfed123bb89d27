"""Clusters and playbooks as users have them, with several obstacles to each launch."""

import json
import random
import shutil

import pytest
import yaml
from lab.host import GATEWAY
from lab.machine import USER, USER_ID
from support import require
from support.inventories import write_inventory
from support.packages import Site, index_of, uv_wheels, wheel
from support.stage import JOBS, PLAIN

# Too large to be sent with the start, or in a bundle of fetch, and larger than one chunk.
DATA = random.Random(0).randbytes(9 << 20)
BANNER = "echo 'Welcome to {the cluster}'; printf '\\033]0;a title\\007'; echo 'Quota: 91% used' >&2\n"


@pytest.fixture
def job(tmp_path):
    (tmp_path / "src").mkdir()
    shutil.copy(JOBS / "greet.py", tmp_path / "src")
    (tmp_path / "src/data.bin").write_bytes(DATA)
    files = {"launch_src": str(tmp_path / "src"), "launch_script": "greet.py", "launch_args": ["data.bin"]}
    return PLAIN | files | {"launch_checkpoint_dir": "out"}


def succeed(result):
    assert result.returncode == 0, result.stdout
    assert "WARNING" not in result.stdout, result.stdout


def assert_fetched(lab, name, user):
    out = lab.dir / "runs" / name / "files/out"
    assert (out / "data.bin").read_bytes() == DATA
    assert (out / "rank-1").read_text().startswith(f"rank 1 of 2 is {user} ")


def test_a_university_cluster(make_lab, job, tmp_path):
    """A jump host, port 2222, no sudo, one home with a space in it, a banner, and an index as the only way out."""
    lab = make_lab(hosts=["gate", "gpu-1", "gpu-2"], shared_home=True)
    gate, *nodes = lab.hosts
    for host in lab.hosts:
        home = host.add_user("Ada Lovelace")
    (home / ".bashrc").write_text(BANNER)
    for node in nodes:  # the controller has no link to these addresses
        node.configure_sshd(f"ListenAddress [{node.fabric_address}]:2222")
    inventory = write_inventory(
        lab.dir,
        {f"host_vars/{node.name}.yml": {"fabric_interface": node.fabric_interface} for node in nodes},
        source="hosts",
        hosts=[f"{node.name}:2222" for node in nodes],
        user=USER,
        ssh_args=f"-F {lab.dir}/ssh_config -J {USER}@{gate.name}",
    )
    addresses = "".join(f"Host {node.name}\n  HostName {node.fabric_address}\n" for node in nodes)
    (lab.dir / "ssh_config").write_text(addresses + lab.ssh_config.read_text())
    with lab.controller_network():
        index = Site(index_of(tmp_path, wheel(tmp_path, "alpha"), *uv_wheels().glob("uv-*")), host=str(GATEWAY))
    job |= {"launch_name": "far", "launch_venv": None, "venv_packages": ["alpha"]}
    job["launch_prepare"] = "python -c 'import alpha'"

    with index:
        succeed(lab.playbook("train", job, (), inventory, {"PIP_INDEX_URL": f"{index.url}/simple"}))
    succeed(lab.playbook("fetch", {}, (), inventory))

    assert_fetched(lab, "far", USER)
    assert {path.lstat().st_uid for path in (home / ".muster").rglob("*")} == {USER_ID}
    assert sorted(path.name for path in (home / ".muster/runs/far").glob("gpu-*")) == ["gpu-1", "gpu-2"]


def test_the_roles_in_a_users_play_with_become_facts_and_two_launches(make_lab, job, tmp_path):
    require("sudo")
    lab = make_lab()
    (tmp_path / "sudoers").write_text("ALL ALL=(ALL) NOPASSWD: ALL\n")
    for host in lab.hosts:
        host.add_user()
        host.home.chmod(0o700)
        (host.home / ".ansible/tmp").mkdir(parents=True)  # or Ansible warns, when it gathers facts
        host.mount(tmp_path / "sudoers", "/etc/sudoers")
    second = {"launch_name": "second", "launch_script": None, "launch_args": [], "launch_src": None}
    second |= {"launch_command": "echo on {{ ansible_facts.hostname }}", "launch_checkpoint_dir": None}
    play = {
        "hosts": "cluster",
        "gather_facts": True,
        "gather_subset": ["!all", "!min", "platform"],
        "become": True,
        "vars": job | {"ansible_user": USER, "launch_name": "first"},
        "roles": ["muster.cluster.launch"],
        "tasks": [
            {"ansible.builtin.include_role": {"name": "muster.cluster.launch"}, "vars": second},
            {"ansible.builtin.import_role": {"name": "muster.cluster.fetch"}},
        ],
    }
    (tmp_path / "site.yml").write_text(yaml.safe_dump([play]))

    succeed(lab.playbook(tmp_path / "site.yml", env={"ANSIBLE_PYTHON_INTERPRETER": "auto_silent"}))

    assert_fetched(lab, "first", "root")
    assert json.loads((lab.dir / "runs/second/run.json").read_text())["state"] == "succeeded"
    assert "on node-1" in (lab.dir / "runs/second/node-1.log").read_text()


def test_a_play_whose_hosts_do_not_keep_in_step_is_refused(make_lab, job, tmp_path):
    lab = make_lab(1)
    play = {"hosts": "cluster", "gather_facts": False, "strategy": "free"}
    (tmp_path / "site.yml").write_text(
        yaml.safe_dump([play | {"roles": [{"role": "muster.cluster.launch", "vars": job}]}])
    )
    result = lab.playbook(tmp_path / "site.yml")
    assert result.returncode != 0 and "strategy: linear" in " ".join(result.stdout.split()), result.stdout
    assert not list(lab.hosts[0].home.iterdir())
