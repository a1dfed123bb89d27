"""Read each recipe of docs/clouds.md with ansible-inventory. No connection is made."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import ROOT, require

PAGE = (ROOT / "docs/clouds.md").read_text()
SECTIONS = dict(re.findall(r"(?ms)^##+ ([^\n]+)\n(.*?)(?=^##|\Z)", PAGE))
RECIPES = {
    title: files
    for title, text in SECTIONS.items()
    if (files := dict(re.findall(r"(?s)```yaml\n# (\S+)\n(.*?)```", text)))
}

# The real ssh says where it would log in, and the command then runs here.
SSH = """#!/bin/sh
{ssh} -G -F {folder}/ssh_config "$@" >{folder}/logins/$$ </dev/null || exit
for command; do :; done
exec sh -c "$command"
"""
SINFO = '#!/bin/sh\nfor n in 0 1; do echo "main*|gpu-$n|gpu-$n|idle|128|900000|gpu:8|infinite|none"; done\n'
# The aliases that SkyPilot and Together's command write.
SSH_CONFIG = """
Host train
  HostName 203.0.113.11
Host train-worker1
  HostName 203.0.113.12
Host train-worker2
  HostName 203.0.113.13
Host train*
  User gcpuser
Host together
  HostName slurm-login
  User me
"""
# What the vendors' plugins add to the inventory, before a recipe's own expressions.
VENDORS_HOSTS = {
    "amazon.aws.aws_ec2": {
        "aws_ec2": {
            "hosts": {
                "i-01": {"public_ip_address": "203.0.113.11", "private_ip_address": "192.0.2.11"},
                "i-02": {"private_ip_address": "192.0.2.12"},
            }
        }
    },
    "azure.azcollection.azure_rm": {
        "ungrouped": {
            "hosts": {
                "vm": {"ansible_host": "203.0.113.11", "virtual_machine_size": "Standard_ND96isr_H100_v5", "vmss": {}},
                "gpus_0": {"ansible_host": "203.0.113.12", "virtual_machine_size": None, "vmss": {"name": "gpus"}},
                "nfs": {"ansible_host": "203.0.113.13", "virtual_machine_size": "Standard_D4s_v5", "vmss": {}},
            }
        }
    },
}

TWO_VMS = ["ubuntu@203.0.113.11:22", "ubuntu@203.0.113.12:22"]
# For each recipe, the nodes in the order of their ranks, and the logins that reading it makes.
EXPECTED = {
    "Lambda": (["worker-a", "worker-b"], [f"ubuntu@worker-{each}:22 via ubuntu@[203.0.113.1]" for each in "ab"]),
    "Nebius": (["203.0.113.11", "203.0.113.12"], TWO_VMS),
    "Soperator": (["gpu-0", "gpu-1"], ["root@203.0.113.1:22"]),
    "RunPod": (["203.0.113.11-17445", "203.0.113.11-17446"], ["root@203.0.113.11:17445", "root@203.0.113.11:17446"]),
    "Together": (["gpu-0", "gpu-1"], ["me@slurm-login:22"]),
    "Voltage Park": (["203.0.113.11", "203.0.113.12"], TWO_VMS),
    "AWS": (["i-01", "i-02"], ["ubuntu@192.0.2.12:22", "ubuntu@203.0.113.11:22"]),
    "Azure": (["gpus_0", "vm"], ["azureuser@203.0.113.11:22", "azureuser@203.0.113.12:22"]),
    "SkyPilot": (["train", "train-worker1", "train-worker2"], [f"gcpuser@203.0.113.{n}:22" for n in (11, 12, 13)]),
    "Terraform": (["203.0.113.12", "203.0.113.11"], TWO_VMS),
}


def write_recipe(folder, files):
    """A vendor's plugin is replaced by its hosts, and by `constructed` for the recipe's expressions."""
    for name, text in files.items():
        path, options = folder / name, yaml.safe_load(text)
        path.parent.mkdir(parents=True, exist_ok=True)
        if hosts := VENDORS_HOSTS.get(options.get("plugin")):
            assert name == f"{options['plugin'].rpartition('.')[2]}.yml"
            expressions = {"compose": options.get("compose", {}), "groups": options.get("conditional_groups", {})}
            path.with_name(f"{name}.yml").write_text(
                json.dumps({"plugin": "constructed", "strict": True} | expressions)
            )
            text = json.dumps(hosts)
        path.write_text(text)


def login_of(path):
    settings = dict(line.partition(" ")[::2] for line in path.read_text().splitlines())
    jump = f" via {settings['proxyjump']}" if "proxyjump" in settings else ""
    return f"{settings['user']}@{settings['hostname']}:{settings['port']}{jump}"


def test_every_recipe_has_an_expectation_and_the_page_says_that_none_ran_live():
    assert (list(RECIPES), sum(map(len, RECIPES.values()))) == (list(EXPECTED), PAGE.count("```yaml"))
    assert "None of these recipes has been tried on the live service." in PAGE


@pytest.mark.parametrize("title", EXPECTED)
def test_a_recipe_lists_its_nodes_and_logs_in_as_the_vendor_says(tmp_path, title):
    require("ssh")
    write_recipe(tmp_path / "cluster", RECIPES[title])
    (tmp_path / "logins").mkdir()
    (tmp_path / "ssh_config").write_text(SSH_CONFIG)
    (tmp_path / "hostfile").write_text("203.0.113.12\n203.0.113.11")  # `terraform output -raw` adds no newline
    for name, text in {"ssh": SSH.format(ssh=shutil.which("ssh"), folder=tmp_path), "sinfo": SINFO}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    env = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "LC_ALL": "C.UTF-8",
        "ANSIBLE_SSH_EXECUTABLE": str(tmp_path / "ssh"),
        "ANSIBLE_COLLECTIONS_PATH": str(ROOT / "collections"),
        "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true",
    }
    command = [Path(sys.executable).with_name("ansible-inventory"), "-i", "cluster", "--list"]
    done = subprocess.run(command, cwd=tmp_path, env=env, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Could not probe" not in done.stderr
    listing = json.loads(done.stdout, object_hook=lambda group: group.get("__ansible_unsafe", group))
    variables = listing["_meta"]["hostvars"]
    nodes = sorted(listing["cluster"]["hosts"], key=lambda host: variables[host]["node_rank"])
    assert (nodes, sorted(set(map(login_of, (tmp_path / "logins").iterdir())))) == EXPECTED[title]
    if title == "RunPod":
        assert {variables[node]["fabric_interface"] for node in nodes} == {"ens1"}


@pytest.mark.parametrize(("title", "name"), [("AWS", "aws_ec2.yml"), ("Azure", "azure_rm.yml")])
def test_a_vendor_s_plugin_has_the_options_that_its_recipe_sets(title, name):
    options = yaml.safe_load(RECIPES[title][name])
    plugin = options.pop("plugin")
    command = [Path(sys.executable).with_name("ansible-doc"), "--json", "--type", "inventory", plugin]
    done = subprocess.run(command, env=os.environ | {"LC_ALL": "C.UTF-8"}, input="", capture_output=True, text=True)
    assert options.keys() <= json.loads(done.stdout)[plugin]["doc"]["options"].keys()
