"""Jobs in real containers, from images that the tests build and a real registry serves."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
from lab.machine import USER, USER_ID
from support import cache, eventually, hardware, images, packages
from support.command import ENV, MUSTER, muster, start_muster
from support.containers import allow_user, containers, wait_until_no_container, with_runtime
from support.stage import JOBS, Stage
from support.webhook import webhook

LOGIN = {"REGISTRY_USERNAME": images.USERNAME, "REGISTRY_PASSWORD": images.PASSWORD}
SECRET = "token-5d41402abc"
RUNTIMES = ["docker", "podman", "apptainer", "enroot"]


def runtimes(*quick):
    return pytest.mark.parametrize(
        "runtime", [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in RUNTIMES]
    )


def stage_in(lab, **variables):
    return Stage(lab, **{"launch_venv": None} | variables)


def command_in(lab, line, **variables):
    return stage_in(lab, launch_script=None, launch_args=None, launch_command=line, **variables)


def refusal(stage, env=None, **variables):
    """The message of a launch that fails before any node has a supervisor."""
    result = stage.train(env={"ANSIBLE_STDOUT_CALLBACK": "muster.cluster.brief"} | (env or {}), **variables)
    assert result.returncode != 0, result.stdout
    assert not any(stage.state(host) for host in stage.lab.hosts)
    assert len(result.stdout) < 1500, result.stdout
    return " ".join(result.stdout.split())


def holders(lab, *texts):
    """The files of the controller and the hosts, and the command lines, that hold one of the texts."""
    search = ["grep", "-rlF", "--devices=skip", *(f"--regexp={text}" for text in texts)]
    files = [lab.run([*search, lab.dir, "--exclude-dir=stage-*", "--exclude-dir=overlay"]).stdout]
    files += [host.run([*search, host.home, "/run", "/dev/shm"]).stdout for host in lab.hosts]
    lines = [" ".join(each.argv) for host in lab.hosts for each in host.processes()]
    return "".join(files).split() + [line for line in lines if any(text in line for text in texts)]


@runtimes("docker", "podman", "apptainer")
def test_a_job_from_a_private_image_runs_fails_and_leaves_nothing(make_lab, runtime):
    lab = with_runtime(make_lab(2), runtime)
    image = f"{lab.registry.private}/job:1"
    stage = stage_in(lab, launch_image=image, launch_secrets=["TOKEN", *LOGIN], launch_detach=True)
    result = stage.train(env=LOGIN | {"TOKEN": SECRET})
    assert result.returncode == 0, result.stdout
    assert f"Image: {image}, with {runtime}" in result.stdout
    for worker in stage.started(2, attempt=1):
        assert worker["env"].items() >= {"FROM_ENTRYPOINT": "yes", "TOKEN": SECRET}.items()
        assert (worker["env"]["PATH"].startswith(images.PATH), "REGISTRY_PASSWORD" in worker["env"]) == (True, False)
    stage.do([0, 1], "leave_orphan(); print('the token is', os.environ['TOKEN'])")
    assert holders(lab, SECRET, images.PASSWORD, images.BASIC_TOKEN) == []

    shown = muster(lab, "exec", "--", "only-in-image; echo $FROM_ENTRYPOINT ${PWD##*/}; exit 3")
    assert shown.stdout == f"--- node-0 and node-1 (exit code 3) ---\nfrom the image\nyes {stage.name}\n"

    stage.tell(1, "print('ValueError: bad batch'); os._exit(7)")
    wait_until_no_container(lab)
    record = stage.status()
    assert (record["state"], record["cause"]["node"]) == ("failed", "node-1")
    assert "bad batch" in record["cause"]["evidence"]
    assert [node["exit_code"] for node in record["nodes"]] == [143, 7]
    assert (record["job"]["image"], record["job"]["image_digest"]) == (image, lab.digest)
    assert not (lab.hosts[0].home / ".muster/envs").exists()


@pytest.mark.slow
@runtimes()
def test_root_in_a_container_cannot_write_to_launch_data(make_lab, runtime):
    lab = with_runtime(make_lab(1), runtime)
    (lab.dir / "words.txt").write_text("as sent\n")
    line = "echo changed > data/words.txt || echo refused; cat data/words.txt"
    stage = command_in(lab, line, launch_data={"words.txt": "data/"}, launch_mounts=[])
    result = stage.train()
    assert result.returncode == 0, result.stdout
    assert "refused\nas sent" in stage.log("node-0")


@runtimes("podman")
def test_an_image_that_is_missing_refused_or_without_python_starts_no_node(make_lab, runtime):
    lab = with_runtime(make_lab(1), runtime)
    stage, registry = stage_in(lab), lab.registry
    registry.add("bare:1", [images.shell_layer()])
    assert f"has no image {registry.public}/job:2" in refusal(stage, launch_image=f"{registry.public}/job:2")
    assert "bare:1 has no python3" in refusal(stage, launch_image=f"{registry.public}/bare:1")
    assert "or needs a login" in refusal(stage, launch_image=f"{registry.private}/job:1")
    wait_until_no_container(lab)


@pytest.mark.slow
@runtimes()
def test_other_faults_of_an_image_are_named(make_lab, runtime):
    lab = with_runtime(make_lab(1), runtime)
    stage, registry = stage_in(lab), lab.registry
    wrong = {"launch_secrets": list(LOGIN), **LOGIN, "REGISTRY_PASSWORD": "not-the-one"}
    message = refusal(stage, launch_image=f"{registry.private}/job:1", **wrong)
    assert ("refused the login" in message, "not-the-one" in message) == (True, False)
    assert "could not be pulled from" in refusal(stage, launch_image=f"{registry.public[:-1]}9/job:1")
    assert "/no/such/folder, which is not on this node" in refusal(stage, launch_mounts=["/no/such/folder"])
    assert "has no mpirun" in refusal(stage, launch_launcher="mpirun")
    if runtime != "docker":  # podman's service does not give Docker's client the reason; a unit test has Docker's words
        registry.add("bare:1", [images.shell_layer()], Entrypoint=None)
        assert "bare:1 has no python3" in refusal(stage, launch_image=f"{registry.public}/bare:1")

    registry.add("server:1", Entrypoint=["/bin/bash", "-c", "echo usage: server; exit 2"])
    server = command_in(lab, "only-in-image", launch_image=f"{registry.public}/server:1")
    assert "add --entrypoint= to launch_runtime_args" in refusal(server)
    assert server.train(launch_runtime_args=["--entrypoint", ""]).returncode == 0
    wait_until_no_container(lab)


@pytest.mark.slow
@runtimes()
def test_two_hosts_train_on_the_image_s_torch_and_sample_from_it(make_lab, runtime):
    lab = with_runtime(make_lab(2), runtime)
    torch = images.packages_layer("torch", next(cache.torch_env().glob("lib/*/site-packages")))
    lab.registry.add("torch:1", [images.shell_layer(), images.python_layer(), torch])
    job = {"launch_image": f"{lab.registry.public}/torch:1", "train_workload": "smoke", "launch_name": "smoke"}
    result = lab.playbook("train", job | {"smoke_steps": 20, "smoke_save_every": 10}, timeout=550)
    assert result.returncode == 0, result.stdout
    record = json.loads((lab.dir / "runs/smoke/run.json").read_text())
    assert (record["world_size"], record["metrics"]["step"], bool(record["checkpoint"])) == (2, 20, True)
    sample = lab.playbook("sample", {"sample_prompt": "The pilot", "sample_length": 20})
    assert "From smoke:\n\nThe pilot" in sample.stdout, sample.stdout
    wait_until_no_container(lab)


@pytest.mark.slow
@runtimes()
def test_all_nodes_run_one_digest(make_lab, runtime):
    lab = with_runtime(make_lab(2), runtime)
    stage = command_in(lab, "echo edition $EDITION.")
    assert stage.train("--limit", "node-0").returncode == 0
    newer = lab.registry.add("job:1", Env=[f"PATH={images.PATH}", "EDITION=2"])
    assert stage.train("--limit", "node-1").returncode == 0

    lab.hosts[0].mount("/dev/null", "/etc/ssl/certs/ca-certificates.crt")  # it can no longer pull
    if runtime == "docker":
        lab.hosts[0].reboot()  # its service has read the certificates
    assert "differs between" in refusal(command_in(lab, "true"))
    lab.hosts[0].sandbox.must("umount", "/etc/ssl/certs/ca-certificates.crt")
    lab.hosts[0].reboot()

    assert stage.train().returncode == 0
    assert ("edition 2." in stage.log("node-0"), stage.record["job"]["image_digest"]) == (True, newer)
    assert "edition ." in stage.train(launch_image=f"{lab.registry.public}/job@{lab.digest}").stdout
    lab.registry.stop()
    offline = stage.train()
    assert (offline.returncode, "WARNING" in offline.stdout) == (0, False)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["podman", "apptainer", "enroot"])  # Docker's client passes no device to podman
def test_the_site_s_settings_devices_and_limits_reach_the_job(make_lab, runtime, tmp_path):
    lab = with_runtime(make_lab(1), runtime)
    host = lab.hosts[0]
    (tmp_path / "nccl.conf").write_text("NCCL_TOPO_FILE=/opt/site/topo.xml\n")
    (tmp_path / "topo.xml").write_text("the topology\n")
    (data := tmp_path / "my data").mkdir()
    (data / "part").write_text("the data\n")
    (devices := tmp_path / "infiniband").mkdir()
    os.mknod(devices / "uverbs0", 0o20666, os.makedev(1, 3))
    host.mount(tmp_path / "topo.xml", "/opt/site/topo.xml")
    host.mount(tmp_path / "nccl.conf", "/etc/nccl.conf")
    host.mount(devices, "/dev/infiniband")
    host.configure_sshd("SetEnv NCCL_IB_TIMEOUT=22 LD_LIBRARY_PATH=/host/lib PATH=/usr/local/bin:/usr/bin:/usr/sbin")
    host.run(["touch", "/dev/shm/from-host"])
    line = (
        "cat /opt/site/topo.xml /data/part; ls /dev/infiniband /dev/shm /sys/class/net; "
        "touch /data/new || echo no write; echo timeout $NCCL_IB_TIMEOUT, locked $(ulimit -l); "
        "[[ $LD_LIBRARY_PATH != */host/* ]] && touch ~/a $HF_HOME"
    )
    stage = command_in(lab, line, launch_mounts=[f"{data}:/data:ro"], launch_prepare='mkdir -p "$HF_HOME"')
    result = stage.train()
    assert result.returncode == 0, result.stdout
    locked = host.run(["bash", "-c", "ulimit -Hl"]).stdout.strip()
    expected = ["the topology", "the data", "uverbs0", "from-host", host.fabric_interface, "no write"]
    assert [text for text in expected if text not in stage.log("node-0")] == []
    assert any(f"timeout 22, locked {limit}" in stage.log("node-0") for limit in (locked, "unlimited"))
    assert (host.home / ".muster/scratch/cache/huggingface").is_dir()


# Stand-ins for a CUDA build of torch and for libibverbs, which list the device files that the container has.
TORCH = {
    "torch/__init__.py": """
import glob
from types import SimpleNamespace as Object
__version__, version = "2.6.0a0+nv", Object(cuda="12.6")
cuda = Object(init=lambda: None, device_count=lambda: len(glob.glob("/dev/nvidia[0-9]")))
cuda.get_device_capability = lambda index: (9, 0)
def arange(count, device):
    return Object(sum=lambda: Object(item=lambda: sum(range(count))))
""",
    "torch-2.6.0a0+nv.dist-info/METADATA": "Metadata-Version: 2.1\nName: torch\nVersion: 2.6.0a0+nv\n",
    "torch-2.6.0a0+nv.dist-info/RECORD": "",
}
VERBS = """
#include <unistd.h>
static char *devices[] = {"mlx5_0"};
char **ibv_get_device_list(int *count) { *count = !access("/dev/infiniband/uverbs0", R_OK); return devices; }
char *ibv_get_device_name(char *device) { return device; }
"""


@pytest.mark.slow
def test_gpus_and_adapters_are_checked_from_inside(make_lab, tmp_path):
    lab = with_runtime(make_lab(1), "podman")
    host, base = lab.hosts[0], [images.shell_layer(), images.python_layer(), images.packages_layer("gpus", None, TORCH)]
    library = tmp_path / "libibverbs.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=VERBS, text=True, check=True)
    lab.registry.add("job:1", base)
    lab.registry.add("verbs:1", [*base, images.files_layer("verbs", trees={"/usr/lib/libibverbs.so.1": library})])
    host.install("nvidia-smi", hardware.nvidia_smi(2))
    host.mount(hardware.write_sysfs(tmp_path / "sysfs", hardware.rails(1)), "/sys/class/infiniband")
    (cdi := tmp_path / "cdi").mkdir()
    host.mount(cdi, "/etc/cdi")

    def offer_gpus(count):
        nodes = [{"path": f"/dev/nvidia{index}", "type": "c", "major": 1, "minor": 3} for index in range(count)]
        devices = [{"name": "all", "containerEdits": {"deviceNodes": nodes}}]
        (cdi / "nvidia.json").write_text(
            json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices})
        )

    line = "echo recorder $TORCH_NCCL_TRACE_BUFFER_SIZE"
    stage = command_in(lab, line, launch_require_rdma=True, launch_preflight=False)
    assert "nvidia-ctk cdi generate" in refusal(stage)
    offer_gpus(1)
    assert "can use 1 of the 2 GPUs" in refusal(stage)
    offer_gpus(2)
    assert "libibverbs does not load in" in refusal(stage)
    stage.variables["launch_image"] = f"{lab.registry.public}/verbs:1"
    assert "does not list mlx5_0" in refusal(stage)
    (devices := tmp_path / "infiniband").mkdir()
    os.mknod(devices / "uverbs0", 0o20666, os.makedev(1, 3))
    host.mount(devices, "/dev/infiniband")
    result = stage.train()
    assert (result.returncode, "recorder 2000" in result.stdout) == (0, True), result.stdout


@pytest.mark.slow
@runtimes()
def test_a_login_without_root_owns_the_job_s_files(make_lab, runtime):
    lab = with_runtime(make_lab(1), runtime)
    host = lab.hosts[0]
    home = host.add_user()
    allow_user(lab, host)
    line = 'touch made ~/own && python3 -c "import getpass; getpass.getuser()" && sleep 1000'
    stage = command_in(lab, line, launch_mounts=[], launch_detach=True, ansible_user=USER)
    result = stage.train()
    assert result.returncode == 0, result.stdout
    eventually(lambda: any(each.argv == ["sleep", "1000"] for each in host.processes()), "the job")
    assert stage.play("stop", ansible_user=USER).returncode == 0
    assert (stage.record["state"], stage.record["nodes"][0]["exit_code"]) == ("stopped", 143)
    assert (home / ".muster/work" / stage.name / "made").exists()
    assert {path.lstat().st_uid for path in (home / ".muster").rglob("*")} == {USER_ID}


@pytest.mark.slow
@runtimes()
def test_exec_and_ssh_leave_no_container(make_lab, runtime):
    lab = with_runtime(make_lab(1), runtime)
    stage = command_in(lab, "true")
    assert stage.train().returncode == 0
    assert "(timed out, no output)" in muster(lab, "exec", "--timeout", "3", "--", "trap '' TERM; sleep 1234").stdout
    wait_until_no_container(lab)

    running = start_muster(lab, "exec", "--", "sleep 1234")
    eventually(lambda: any(each.argv == ["sleep", "1234"] for each in lab.hosts[0].processes()), "the command")
    stage.kill(lab.hosts[0], "--norc")  # the host's end of it, by SIGKILL
    running.wait(timeout=60)
    wait_until_no_container(lab)

    assert muster(lab, "ssh", input="only-in-image; exit 4\n").stdout == "from the image\n"
    command = shlex.join([*MUSTER, "ssh", "-i", str(lab.inventory)])
    keys = 'echo "<$(only-in-image) $PWD $-"; exit 3\n'
    result = lab.run(["script", "--quiet", "--return", "--command", command, "/dev/null"], ENV, input=keys)
    assert (result.returncode, f"<from the image {stage.workdir(lab.hosts[0])} him" in result.stdout) == (3, True), (
        result.stdout
    )
    wait_until_no_container(lab)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["docker", "podman"])
def test_a_killed_client_changes_nothing_and_a_killed_container_ends_the_job(make_lab, runtime):
    lab = with_runtime(make_lab(2), runtime)
    stage = stage_in(lab).start(2)
    for host in lab.hosts:
        stage.kill(host, "--pull=never")
    stage.tell([0, 1], "sys.exit(0)")
    assert stage.finish()["state"] == "succeeded"
    wait_until_no_container(lab)

    with webhook(lab) as hook:
        stage.start(2, launch_notify_url=hook.address, launch_on_end="only-in-image >ended-$MUSTER_STATE")
        lab.hosts[0].run([runtime, "kill", *containers(lab, lab.hosts[0])])
        cause = stage.finish()["cause"]
        assert (cause["id"], cause["node"], "its container" in cause["evidence"]) == ("supervisor_died", "node-0", True)
        wait_until_no_container(lab)
        assert hook.events == [("end", "lost", "supervisor_died")]
    assert (stage.workdir(lab.hosts[0]) / "ended-lost").read_text() == "from the image\n"


@pytest.mark.slow
def test_a_run_waits_for_another_that_its_container_cannot_see(make_lab):
    lab = with_runtime(make_lab(1), "podman")
    first = stage_in(lab).start(1)
    second = stage_in(lab, launch_after=first.name, launch_detach=True)
    assert second.train().returncode == 0
    assert (second.status()["waiting_for"], second.events("start")) == (first.name, [])
    first.tell(0, "sys.exit(0)")
    second.started(1, attempt=1)
    second.tell(0, "sys.exit(0)")
    wait_until_no_container(lab)


@pytest.mark.slow
def test_a_file_chooses_its_runtime_and_must_be_the_same_on_all_nodes(make_lab):
    lab = with_runtime(make_lab(2), "apptainer")
    stage = command_in(lab, "only-in-image", launch_image="~/job.sif", launch_runtime=None)
    assert "job.sif is not on this node" in refusal(stage)
    for host in lab.hosts:
        assert host.run(["apptainer", "pull", "job.sif", f"docker://{lab.registry.public}/job:1"]).returncode == 0
    assert "differs between" in refusal(stage)
    (lab.hosts[1].home / "job.sif").write_bytes((lab.hosts[0].home / "job.sif").read_bytes())
    preview = stage.train("--check")
    assert "Image: ~/job.sif, with apptainer" in preview.stdout
    assert stage.train().returncode == 0


@pytest.mark.slow
def test_a_dstack_task_with_an_image_volumes_and_a_login(make_lab):
    lab = with_runtime(make_lab(2), "docker")
    task = {
        "type": "task",
        "nodes": 2,
        "image": f"{lab.registry.private}/job:1",
        "registry_auth": {"username": images.USERNAME, "password": "${{ env.NGC_API_KEY }}"},
        "env": ["NGC_API_KEY"],
        "volumes": [f"{lab.dir}/new/cache:/cache", {"instance_path": str(JOBS), "path": "/jobs"}],
        "commands": ["ls /jobs/puppet.py", 'echo "$(only-in-image)${FROM_ENTRYPOINT-}" >/cache/$DSTACK_NODE_RANK'],
    }
    (lab.dir / "task.yml").write_text(json.dumps(task))
    variables = {"launch_task": "task.yml", "launch_image": None, "launch_runtime": None}
    result = lab.playbook("train", variables, env={"NGC_API_KEY": images.PASSWORD})
    assert result.returncode == 0, result.stdout
    assert "with docker" in result.stdout
    assert [path.read_text() for path in Path(lab.dir, "new/cache").iterdir()] == ["from the image\n"] * 2
    assert holders(lab, images.PASSWORD, images.BASIC_TOKEN) == []


@pytest.mark.slow
@runtimes()
def test_packages_are_added_over_the_image_s_own(make_lab, runtime, tmp_path):
    lab = with_runtime(make_lab(2), runtime)
    own = TORCH | {
        "torch/run.py": "import sys, torch, trainer, helper, old\n"
        "def main(): print('found', torch.__file__, helper.__file__, old.__version__, trainer.__version__)\n",
        "torch/version.py": "cuda = None\n",
        "torch/__init__.py": "from . import cuda, version\n__version__ = '2.6.0a0+nv'\n",
        "torch-2.6.0a0+nv.dist-info/entry_points.txt": "[console_scripts]\ntorchrun = torch.run:main\n",
    }
    for name in ("helper", "old"):
        own[f"{name}/__init__.py"] = "__version__ = '1.0'\n"
        own[f"{name}-1.0.dist-info/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
    lab.registry.add("job:1", [images.shell_layer(), images.python_layer(), images.packages_layer("own", None, own)])
    packages.wheel(tmp_path, "trainer", "3.0", requires=["torch>=2.6", "helper", "old>=2"])
    for name in ("torch", "helper", "old", "later"):
        packages.wheel(tmp_path, name, "2.9")
    line = f"torchrun --nnodes=2 && uv pip install --no-index -f {lab.dir}/wheels later && python -c 'import later'"
    packages.wheel(lab.dir / "wheels", "later")
    stage = command_in(lab, line, venv_packages=["trainer"])
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{tmp_path} {packages.uv_wheels()}"}
    for __ in range(2):
        result = stage.train(env=env)
        assert result.returncode == 0, result.stdout
        site = f"/usr/local/lib/{images.PYTHON.name}/dist-packages"
        assert f"found {site}/torch/__init__.py {site}/helper/__init__.py 2.9 3.0" in result.stdout
    (built,) = (lab.hosts[1].home / ".muster/envs").glob("[!.]*")
    assert json.loads((built / ".muster-ready").read_text())["packages"] == ["old==2.9", "trainer==3.0"]
    assert not list(built.glob("lib/*/site-packages/later*"))
    assert "nowhere" in refusal(command_in(lab, "true", venv_packages=["nowhere"]), env=env)
    wait_until_no_container(lab)
