"""Every ansible command in the manual runs as it is printed, with lab hosts behind the providers' stand-ins."""

import contextlib
import re
import shlex
import shutil

import pytest
import yaml
from support import ROOT, crusoe, dstack, elice, sfcompute, workloads
from support.slurm import slurm_lab

COMMAND = re.compile(r"^    (ansible\S* .*-i inventories/(\w+).*)", re.M)
PAGES = [page for page in (*ROOT.glob("*.md"), *ROOT.glob("*/*.md")) if COMMAND.search(page.read_text())]
IN_CI = ("README.md", "docs/jobs.md")

# The files that the pages name, beside job.yml, which is the one of docs/jobs.md.
FILES = {
    "train.py": "import os; os.makedirs('out', exist_ok=True); open('out/model', 'w').write('trained')",
    "requirements.txt": "",
    "input.txt": workloads.TEXT,
    "train.dstack.yml": "type: task\nnodes: 2\ncommands: [echo $DSTACK_NODE_RANK]",
    "crusoe-fleet.dstack.yml": "type: fleet\nnodes: 2\nbackends: [crusoe]\nresources: {gpu: 'A100:80GB:8'}",
}


@contextlib.contextmanager
def service(lab, name, provisioned_first):
    """The environment in which inventories/<name> leads to the lab."""
    if name in ("local", "slurm") or (name == "cloud" and not provisioned_first):
        with sfcompute.serving_lab(lab) as api:
            yield api.env
        return
    kinds = {"cloud": sfcompute.SfComputeApi, "crusoe": crusoe.CrusoeApi, "elice": elice.EliceApi}
    with lab.controller_network():
        api = kinds.get(name, dstack.DstackApi)()
    hosts = {f"training-{number}": host for number, host in enumerate(lab.hosts)}
    if name == "cloud":
        api.boot = lambda own, _: sfcompute.ssh_details(
            hosts[own["name"]].address, host_key=hosts[own["name"]].host_key
        )
    elif name == "crusoe":
        api.boot = lambda body: hosts[body["name"]].address
    elif name == "elice":
        api.add_cluster("training", {host.name: host.address for host in lab.hosts}, username="root")
    else:
        api.add_fleet("training", [host.address for host in lab.hosts], backend="vultr")
    with api:
        yield api.env


def checkout(lab, torch_env):
    """A user's folder in which jobs need no download and no GPU."""
    folder = lab.dir / "checkout"
    shutil.copytree(ROOT / "inventories", folder / "inventories")
    for name in ("playbooks", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    for name, text in FILES.items():
        (folder / name).write_text(text)
    job = re.search(r"```yaml\n(# job.yml.*?)```", (ROOT / "docs/jobs.md").read_text(), re.S)[1]
    (folder / "job.yml").write_text(job)
    variables = workloads.stand_in_nanogpt(lab.dir)
    (folder / "CLONE").symlink_to(variables["nanogpt_repo"])
    variables |= {
        "launch_venv": str(torch_env),
        "launch_launcher": "direct",
        "ansible_user": "root",
        "HF_TOKEN": "hf_x",
    }
    variables |= {"provision_confirm": True, "teardown_confirm": True, "benchmark_max_size": "1M"}
    (folder / "playbooks/group_vars").mkdir()
    (folder / "playbooks/group_vars/all.yml").write_text(yaml.safe_dump(variables))
    (lab.home / ".ssh").mkdir(exist_ok=True)
    for suffix in ("", ".pub"):
        shutil.copy(f"{lab.identity}{suffix}", lab.home / f".ssh/id_ed25519{suffix}")
    return folder


def param(page):
    name = str(page.relative_to(ROOT))
    return pytest.param(page, id=name, marks=() if name in IN_CI else pytest.mark.slow)


@pytest.mark.parametrize("page", [param(page) for page in sorted(PAGES)])
def test_the_page_s_commands_succeed(make_lab, torch_env, page):
    found = COMMAND.findall(page.read_text())
    for name in dict.fromkeys(name for _, name in found):
        commands = [command for command, inventory in found if inventory == name]
        if "logs.yml" in commands[0]:  # the page is about a run that exists
            commands.insert(0, f"ansible-playbook playbooks/train.yml -i inventories/{name} -e launch_command=true")
        lab = slurm_lab(make_lab) if name == "slurm" else make_lab(2)
        folder = checkout(lab, torch_env)
        if name == "slurm":
            shutil.copy(lab.inventory, folder / "inventories/slurm/muster.yml")
        with service(lab, name, provisioned_first="provision.yml" in commands[0]) as env:
            for command in commands:
                shortened = re.sub(r"(?<=benchmark_burn_seconds=)\d+", "2", command)
                result = lab.run(shlex.split(shortened, comments=True), env, cwd=folder)
                no_adapters = "perftest" in command and "Nothing could be measured" in result.stdout
                assert result.returncode == 0 or no_adapters, f"{command}\n{result.stdout}"
