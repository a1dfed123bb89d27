"""setup.yml and the roles behind it, on lab hosts."""

import json
import re

from lab.host import GATEWAY
from support.packages import Site, index_of, uv_wheels, wheel
from support.workloads import TEXT, stand_in_nanogpt

PASSWORD = "open-sesame"


def changes(result):
    assert result.returncode == 0, result.stdout
    assert "WARNING" not in result.stdout
    return [int(count) for count in re.findall(r"changed=(\d+)", result.stdout)]


def test_setup_builds_once_from_the_controllers_private_index(lab, tmp_path):
    variables = stand_in_nanogpt(tmp_path) | {"venv_packages": ["alpha"]}
    folder = index_of(tmp_path / "site", wheel(tmp_path, "alpha"), *uv_wheels().glob("uv-*"))
    with lab.controller_network():
        index = Site(folder, f"me:{PASSWORD}", host=str(GATEWAY))
    env = {
        "PIP_INDEX_URL": index.url_with_login + "/simple",
        "PIP_FIND_LINKS": tmp_path / "only-on-the-controller",
    }
    with index:
        assert changes(lab.playbook("setup", variables, ["--check"], env=env)) == [1, 1]
        assert not any((host.home / ".muster").exists() for host in lab.hosts)
        first = lab.playbook("setup", variables, ["-vvvv"], env=env)
    assert changes(first) == [1, 1]
    assert PASSWORD not in first.stdout
    for host in lab.hosts:
        (python,) = host.home.glob(".muster/envs/*/bin/python")
        assert host.run([python, "-c", "import alpha"]).returncode == 0
        assert [file.read_text() for file in host.home.glob(".muster/trees/*/data/*/train.bin")] == [TEXT]
        assert host.run(["grep", "-rlF", PASSWORD, host.home]).stdout == ""

    second = lab.playbook("setup", variables, ["-vvv"], env=env)
    assert changes(second) == [0, 0]
    assert "Ready on 2 nodes: the Python environment and nanoGPT with its data." in second.stdout
    assert re.search(r"Next: ansible-playbook muster.cluster.train -i \S+ -e @\S+\n", second.stdout)
    assert second.stdout.count("Using module file") == len(lab.hosts)


def test_the_roles_work_in_a_users_play_on_a_shared_home(make_lab, tmp_path):
    lab = make_lab(hosts=2, shared_home=True)
    roles = [f"muster.cluster.{role}" for role in ("venv", "smoke", "nanogpt")]
    (tmp_path / "play.yml").write_text(json.dumps([{"hosts": "cluster", "gather_facts": False, "roles": roles}]))
    variables = stand_in_nanogpt(tmp_path) | {"venv_packages": []}
    result = lab.playbook(tmp_path / "play.yml", variables, env={"PIP_FIND_LINKS": uv_wheels(), "PIP_NO_INDEX": "1"})
    assert sum(changes(result)) == 2, "one node builds the environment and one the tree"
    built = sorted(path.parts[-3] for path in lab.hosts[0].home.glob(".muster/*/*/.muster-ready"))
    assert built == ["envs", "lib", "tools", "trees"]
    cleaned = lab.playbook("clean", {"clean_confirm": True})
    assert cleaned.returncode == 0 and "Removed what was marked on 2 nodes" in cleaned.stdout, cleaned.stdout
    assert sorted(path.parts[-3] for path in lab.hosts[0].home.glob(".muster/*/*/.muster-ready")) == ["lib", "tools"]


def test_a_failure_names_the_node_and_gives_uvs_reason(lab):
    variables = {"train_workload": "smoke", "venv_packages": ["absent"], "muster_home": "~/other"}
    result = lab.playbook("setup", variables, env={"PIP_FIND_LINKS": uv_wheels(), "PIP_NO_INDEX": "1"})
    assert result.returncode != 0
    assert re.search(r"node-1: uv could not install the packages:(.|\n)*absent", result.stdout)


def test_bad_input_is_refused_before_any_node_is_called(lab):
    result = lab.playbook("setup", args=["-vvv", "-e", "nanogpt_args=max_iter=5"])
    assert result.returncode != 0
    assert "Did you mean max_iters" in result.stdout
    assert "Using module file" not in result.stdout
