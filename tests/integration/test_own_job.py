"""The user's own job: its text, files and secrets, and a start of all nodes or none."""

import json
import sys

import pytest
from support import ROOT, hardware
from support.sfcompute import serving_lab
from support.stage import JOBS, PLAIN, Stage

AWKWARD = [
    "two words",
    "it's",
    '"quoted"',
    "$(touch hacked)",
    "`id`",
    "$HOME",
    "${local_rank}",
    "",
    "größe 模型",
    "a\nb",
]
SHOW = "import json, os, sys; print('SEEN', json.dumps([sys.argv[1:], os.environ.get('NOTE')]))"


def seen(stage, node):
    return [json.loads(line[5:]) for line in stage.log(node).splitlines() if line.startswith("SEEN ")]


@pytest.mark.parametrize("launcher", ["torchrun", "direct", "command"])
def test_text_arrives_unchanged(lab, torch_env, launcher):
    (lab.dir / "my show.py").write_text(SHOW)
    stage = Stage(lab)
    stage.variables = {"launch_name": stage.name, "launch_venv": torch_env, "launch_env": {"NOTE": "".join(AWKWARD)}}
    if launcher == "command":
        stage.variables["launch_command"] = f'python -c "{SHOW}" "$@"'
    else:
        stage.variables |= {"launch_script": "my show.py", "launch_launcher": launcher}
    words = [*AWKWARD, "--log", "{{ 6 * 7 }}"]
    (lab.dir / "job.yml").write_text(
        "launch_args:\n" + "".join(f"  - {json.dumps(word)}\n" for word in words).replace('"{{', '!unsafe "{{')
    )
    result = stage.train("-e", "@job.yml")
    assert result.returncode == 0, result.stdout
    assert seen(stage, "node-1") == [[words, "".join(AWKWARD)]]
    assert "skipping" not in result.stdout and "WARNING" not in result.stdout


def test_secrets_reach_the_workers_and_nothing_else(lab):
    secrets = {"HF_TOKEN": "hf_from-the-environment", "WANDB_KEY": "from-the-vault-1234"}
    (lab.dir / "vault.yml").write_text(f"WANDB_KEY: {secrets['WANDB_KEY']}")
    stage = Stage(lab, launch_secrets=list(secrets), launch_detach=True)
    started = stage.train("-vvvv", "-e", "@vault.yml", env={"HF_TOKEN": secrets["HF_TOKEN"]})
    assert stage.started(2, attempt=1)[1]["env"].items() >= secrets.items()
    command_lines = [each.argv for host in lab.hosts for each in host.processes()]
    stage.tell(1, "raise ValueError(os.environ['HF_TOKEN'] + ' and ' + os.environ['WANDB_KEY'])")
    stage.wait_until_clear()
    status = stage.play("status", "-vvvv")
    assert "ValueError: ******** and ********" in stage.record["cause"]["evidence"]
    files = [path for top in (stage.output, lab.home, *(host.home for host in lab.hosts)) for path in top.rglob("*")]
    everything = [started.stdout, status.stdout, command_lines, [path.read_bytes() for path in files if path.is_file()]]
    assert not [value for value in secrets.values() if value in str(everything)]


def test_a_sync_follows_the_folder_and_keeps_the_job_s_outputs(lab):
    source = lab.dir / "project"
    (source / "data").mkdir(parents=True)
    files = {".gitignore": "data/\n", "data/big": "x", "old.py": "1", "kept.py": "2", "main.py": "open('made', 'a')"}
    for name, text in files.items():
        (source / name).write_text(text)
    stage = Stage(lab, launch_src="project", launch_script="main.py", launch_prepare="echo $MUSTER_NODE >prepared")
    assert stage.train().returncode == 0
    workdir = stage.workdir(lab.hosts[1])
    inode = (workdir / "kept.py").stat().st_ino
    (source / "old.py").unlink()
    (source / "main.py").write_text("print('second version')")
    (source / "large.bin").write_bytes(bytes(range(256)) * 20_000)  # too large to be sent with the start
    assert stage.train().returncode == 0
    assert {path.name for path in workdir.glob("[!.]*")} == {"kept.py", "main.py", "made", "prepared", "large.bin"}
    assert ((workdir / "kept.py").stat().st_ino, (workdir / "prepared").read_text()) == (inode, "node-1\n")
    assert stage.log("node-1") == "second version\n"
    assert len(list(stage.output.glob("earlier/*/run.json"))) == 1


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"launch_max_restart": 1}, "Did you mean launch_max_restarts?"),
        ({"launch_grace": "soon"}, "a number of seconds"),
        ({"launch_src": JOBS, "launch_script": None, "lauch_script": "greet.py"}, "nothing says what to run"),
        ({"launch_src": JOBS, "launch_src_limit": 0.0001}, "more than launch_src_limit"),
    ],
)
def test_bad_input_is_refused_before_any_node_changes(make_lab, variables, message):
    lab = make_lab(1)
    result = Stage(lab).train(**variables)
    assert result.returncode != 0
    assert message in result.stdout
    assert not list(lab.hosts[0].home.iterdir())


def test_one_machine_under_two_names_gets_a_warning_and_so_does_a_typo(make_lab):
    lab = make_lab(1)
    hosts = {"node-0": {}, "again": {"ansible_host": "node-0"}}
    group = {"hosts": hosts, "vars": {"ansible_ssh_common_args": f"-F {lab.ssh_config}"}}
    (lab.dir / "twice.json").write_text(json.dumps({"cluster": group}))
    stage = Stage(lab, lab.dir / "twice.json", muster_ouput="elsewhere", launch_preflight=False)
    on_cpus = stage.train("--check")
    assert on_cpus.returncode == 0, on_cpus.stdout
    assert "again and node-0 are one machine" in on_cpus.stdout
    assert on_cpus.stdout.count("Did you mean muster_output?") == 1

    lab.hosts[0].install("nvidia-smi", hardware.nvidia_smi())
    on_gpus = stage.train("--check")
    assert on_gpus.returncode != 0 and "would use the same GPUs" in " ".join(on_gpus.stdout.split())
    halves = stage.train("--check", launch_gpus="{{ [0] if inventory_hostname == 'again' else [1] }}")
    assert halves.returncode == 0 and "one machine" not in halves.stdout, halves.stdout


def test_check_shows_the_commands_and_starts_nothing(make_lab):
    lab = make_lab(2)
    result = lab.playbook("train", {"train_workload": "smoke"}, ["--check"])
    assert result.returncode == 0, result.stdout
    for expected in ("torch.distributed.run", "NCCL_SOCKET_IFNAME==fab1", "GLOO_SOCKET_IFNAME=fab0", "ADDR=fd77::10"):
        assert expected in result.stdout
    assert not any((host.home / ".muster").exists() for host in lab.hosts)


def test_if_one_node_cannot_prepare_none_starts(lab):
    stage = Stage(lab, launch_prepare='test $MUSTER_NODE = node-0 || { echo "no data here"; exit 4; }')
    assert stage.train().returncode != 0
    cause = stage.record["cause"]
    assert (cause["id"], cause["node"], cause["evidence"]) == ("prepare_failed", "node-1", "no data here")
    assert not stage.events("start")
    stage.wait_until_clear()


def test_if_one_node_cannot_start_its_supervisor_none_starts(make_lab):
    lab = make_lab(2)
    stage = Stage(lab)
    lab.hosts[1].small_disk(lab.hosts[1].home / ".muster", "64k")
    assert stage.train().returncode != 0
    cause = stage.record["cause"]
    assert (cause["id"], cause["node"], "No space" in cause["evidence"]) == ("start_failed", "node-1", True)
    assert not stage.events("start")
    stage.wait_until_clear()


@pytest.mark.slow
def test_twelve_hosts_and_two_forks_start_in_natural_order(make_lab):
    stage = Stage(make_lab(12)).start(12, "--forks", "2")
    starts = stage.events("start")
    assert [start["node"] for start in starts] == [f"node-{rank}" for rank in range(12)]
    assert {start["env"]["WORLD_SIZE"] for start in starts} == {"12"}
    written = [(stage.node_folder(host) / "command.sh").stat().st_mtime for host in stage.lab.hosts]
    assert max(written) < min(stage.state(host)["started"] for host in stage.lab.hosts)


@pytest.mark.slow
def test_the_guide_s_partition_trains_over_its_ipv6_link(make_lab, torch_env):
    lab = make_lab(2)
    variables = {"train_workload": "smoke", "launch_venv": torch_env, "launch_name": "guide", "smoke_steps": 100}
    with serving_lab(lab) as api:
        result = lab.playbook("train", variables, inventory=ROOT / "inventories/cloud", env=api.env)
    assert result.returncode == 0, result.stdout
    assert "world size 2" in result.stdout and "(fd77::10, " in result.stdout
    record = json.loads((lab.dir / "runs/guide/run.json").read_text())
    assert record.items() >= {"format_version": 1, "state": "succeeded", "world_size": 2, "cause": None}.items()


def test_the_local_inventory_needs_no_ssh(lab):
    variables = PLAIN | {"launch_command": "echo rank $MUSTER_NODE_RANK of $MUSTER_NODES", "launch_name": "here"}
    result = lab.playbook(
        "train", variables, inventory=ROOT / "inventories/local", env={"PATH": f"{sys.prefix}/bin:/bin"}
    )
    assert result.returncode == 0, result.stdout
    assert (lab.dir / "runs/here/local-1.log").read_text() == "rank 1 of 2\n"
