"""launch_preload: workers that are forked from a process that has imported their modules."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from support import eventually, pythons
from support.slurm import slurm_lab
from support.stage import JOBS, Stage

# Notes each import in a file. A forked worker has the module before its script asks for it.
COUNTED = "import os\nwith open('imports', 'a') as log: log.write('.')\nos.environ['SET_ON_IMPORT'] = 'kept'\n"
IS_FORKED = "report('forked', value='counted' in sys.modules)"


def preloading(lab, modules=None, **variables):
    """A stage whose job preloads `counted`, and these other modules, which are given with their source."""
    stage = Stage(lab, **variables)
    modules = {"counted": COUNTED, **(modules or {})}
    (stage.folder / "modules").mkdir()
    for name, source in modules.items():
        (stage.folder / "modules" / f"{name}.py").write_text(source)
    stage.variables = {"launch_preload": list(modules), **stage.variables}
    stage.variables["launch_env"] = {"PYTHONPATH": str(stage.folder / "modules")}
    return stage


def forked(stage, ranks, attempt=1):
    stage.do(ranks, IS_FORKED)
    return [event["value"] for event in stage.events("forked", attempt=attempt)]


def succeed(stage, ranks):
    stage.tell(ranks, "sys.exit(0)")
    assert stage.finish()["state"] == "succeeded"
    return stage.record


def server_of(host):
    (server, *_) = sorted((each for each in host.processes() if "muster_preload" in each.argv), key=lambda p: p.pid)
    return server


@pytest.mark.parametrize(
    ("script", "ending", "version"),
    [("code/describe.py", "raise", None), ("-m code_.describe", 7, "3.9"), ("folder", 0, "3.13")],
)
def test_a_forked_worker_observes_what_a_fresh_one_does(make_lab, script, ending, version):
    lab = make_lab(1)
    for path in ("code/describe.py", "code_/describe.py", "folder/__main__.py"):
        (lab.dir / "job" / path).parent.mkdir(parents=True)
        text = (JOBS / "describe.py").read_text()
        # multiprocessing cannot find the functions of a __main__.py
        (lab.dir / "job" / path).write_text(text.replace("map(square", "map(abs") if "__main__" in path else text)
    environment = lab.dir / "env"
    python = pythons.python(version) if version else sys.executable
    subprocess.run([python, "-m", "venv", "--without-pip", environment], check=True)
    stage = Stage(lab, launch_venv=environment, launch_args=[ending, "a b", "", "é=$HOME"], launch_hang_timeout=600)
    stage.variables |= {"launch_src": "job", "launch_script": script}
    if script == "folder":
        stage.variables |= {"launch_prepare_once": "true"}
    seen = []
    for preload in ([], ["decimal", "multiprocessing"]):
        stage.attach(launch_preload=preload)
        record = stage.finish()
        log = stage.log("node-0").splitlines()
        assert "observed atexit" in log, stage.screen
        unclosed = stage.workdir(lab.hosts[0]) / "unclosed"
        output = log[max(index for index, line in enumerate(log) if line.startswith("observed argv")) :]
        seen.append(
            (output, record["cause"], record["nodes"][0]["exit_code"], record["warnings"], unclosed.read_text())
        )
    assert seen[0] == seen[1]
    assert {"observed thread", "observed atexit"} <= set(seen[1][0])
    assert seen[1][2] == (1 if ending == "raise" else ending)
    stage.wait_until_clear()


def test_one_import_serves_all_workers_and_restarts(make_lab):
    lab = make_lab(3)
    stage = preloading(lab, launch_nproc_per_node=2, launch_max_restarts=1, launch_spares=1, launch_peer_timeout=30)
    stage.start(4, launch_secrets=["KEY"], KEY="a-secret-key")
    stage.do(range(4), "leave_orphan()")
    (worker,) = (each for each in lab.hosts[1].processes() if each.environ.get("RANK") == "3")
    assert worker.argv[1].endswith("puppet.py")
    os.kill(worker.pid, signal.SIGKILL)
    for start in stage.started(4, attempt=2):
        expected = {"RANK": start["rank"], "LOCAL_RANK": start["rank"] % 2, "MUSTER_NODE_RANK": start["rank"] // 2}
        expected |= {"OMP_NUM_THREADS": 1, "SET_ON_IMPORT": "kept", "KEY": "a-secret-key"}
        assert {name: start["env"][name] for name in expected} == {name: str(v) for name, v in expected.items()}
    assert forked(stage, range(4), attempt=2) == [True] * 4
    running = [each.argv for host in lab.hosts for each in host.processes()]
    assert "a-secret-key" not in str(running) and ["sleep", "1000"] not in running

    stage.kill(lab.hosts[1], "muster_node.supervisor.main")
    assert [each["env"]["MUSTER_NODE"] for each in stage.started(4, attempt=3)] == ["node-0"] * 2 + ["node-2"] * 2
    first = succeed(stage, range(4))["restarts"][0]["cause"]
    assert (first["id"], first["node"], first["rank"]) == ("terminated", "node-1", 3)
    assert [(stage.workdir(host) / "imports").read_text() for host in lab.hosts] == ["."] * 3
    assert not [path for path in stage.node_folder(lab.hosts[0]).glob("*.*") if b"a-secret" in path.read_bytes()]
    stage.wait_until_clear()


def test_torch_workers_have_their_own_seeds_and_can_load_data_and_reduce(lab, torch_env):
    stage = preloading(lab, launch_venv=torch_env, launch_nproc_per_node=2, launch_nodes=1, launch_max_restarts=1)
    stage.start(2, launch_preload=["torch", "numpy.random"])
    draw = "report('drawn', values=[random.random(), numpy.random.rand(), torch.rand(1).item()])"
    work = f"""
assert 'torch._dynamo' in sys.modules
import random, numpy, torch, torch.distributed as dist
{draw}
dist.init_process_group('gloo')
total = sum(torch.utils.data.DataLoader(range(4), num_workers=1))
dist.all_reduce(total)
assert total == 12
"""
    stage.do([0, 1], work)
    stage.tell(0, "os.kill(os.getpid(), 9)")
    stage.started(2, attempt=2)
    stage.do([0, 1], work)
    assert len({value for event in stage.events("drawn") for value in event["values"]}) == 12
    stage.tell([0, 1], "dist.destroy_process_group(); sys.exit(0)")
    assert (stage.finish()["state"], stage.record["warnings"]) == ("succeeded", [])


def test_a_seed_that_a_module_sets_on_import_is_kept(lab, torch_env):
    seeds = "import random, numpy, torch\nrandom.seed(1); numpy.random.seed(1); torch.manual_seed(1)\n"
    stage = preloading(lab, {"seeds": seeds}, launch_venv=torch_env, launch_nodes=1).start(1)
    draw = "[random.random(), numpy.random.rand(), torch.rand(1).item()]"
    stage.do(0, f"import random, numpy, torch; first = {draw}\n{seeds}report('same', value=first == {draw})")
    assert stage.events("same")[0]["value"]
    succeed(stage, 0)


def test_modules_that_are_unsafe_to_fork_are_left_to_the_workers(make_lab):
    lab = make_lab(1)
    (lab.dir / "device").touch()
    lab.hosts[0].mount(lab.dir / "device", "/dev/nvidia-uvm")
    unsafe = {
        "starts threads": "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
        "initialises CUDA": "device = open('/dev/nvidia-uvm')",
        "reads RANK": "import os; rank = os.getenv('RANK', '0')",
        "reads MUSTER_RESUME": "import os; resume = 'MUSTER_RESUME' in os.environ",
        "reads the script's arguments": "import argparse; argparse.ArgumentParser().parse_known_args()",
        "leaves /etc/hosts open": "data = open('/etc/hosts')",
        "raised SystemExit (3)": "raise SystemExit(3)",
    }
    stage = preloading(lab, {f"unsafe{index}": source for index, source in enumerate(unsafe.values())})
    stage.start(2, launch_nproc_per_node=2)
    assert forked(stage, [0, 1]) == [True, True]
    stage.do(1, "assert not [name for name in sys.modules if 'unsafe' in name]; import unsafe2")
    stage.do(1, "assert unsafe2.rank == '1'")
    warnings = succeed(stage, [0, 1])["warnings"]
    for index, (warning, reason) in enumerate(zip(warnings, unsafe, strict=True)):
        assert f"unsafe{index} is not preloaded, because it {reason} on import" in warning


def test_a_script_that_sets_a_variable_too_late_is_told(lab):
    stage = preloading(lab, {"hub": "import os; os.getenv('HUB_CACHE')"}, launch_nodes=1).start(1)
    stage.do(0, "os.environ['OTHER'] = '1'; os.environ.setdefault('HUB_CACHE', '/data')")
    succeed(stage, 0)
    assert "The script sets HUB_CACHE" in stage.screen and "sets OTHER" not in stage.screen


def test_a_module_that_is_not_installed_fails_the_run(lab):
    stage = Stage(lab, launch_preload="json,absent")
    stage.attach()
    cause = stage.finish()["cause"]
    assert (cause["id"], "absent" in cause["evidence"], stage.events("start")) == ("missing_module", True, [])
    stage.wait_until_clear()


def test_workers_start_by_themselves_if_an_import_kills_the_server(lab):
    stage = preloading(lab, {"fatal": "import os; os._exit(1)"}, launch_max_restarts=1).start(2)
    stage.tell(0, "os.kill(os.getpid(), 9)")
    stage.started(2, attempt=2)
    assert forked(stage, [0, 1], attempt=2) == [False, False]
    assert "died during its imports" in succeed(stage, [0, 1])["warnings"][0]
    assert (stage.workdir(lab.hosts[0]) / "imports").read_text() == "."


def test_workers_outlive_a_server_that_is_killed_and_a_restart_gets_a_new_one(lab):
    stage = preloading(lab, launch_max_restarts=1).start(2)
    os.kill(server_of(lab.hosts[0]).pid, signal.SIGKILL)
    os.kill(server_of(lab.hosts[1]).pid, signal.SIGSTOP)
    eventually(lambda: stage.state(lab.hosts[0])["summary"]["warnings"], "the warning")
    stage.tell(0, "raise ValueError('bad batch')")
    stage.started(2, attempt=2)
    assert forked(stage, [0, 1], attempt=2) == [True, True]
    assert succeed(stage, [0, 1])["restarts"][0]["cause"]["id"] == "user_exception"
    assert [(stage.workdir(host) / "imports").read_text() for host in lab.hosts] == ["..", "."]
    stage.wait_until_clear()


def test_stop_lets_forked_workers_save(lab):
    stage = preloading(lab, launch_checkpoint_dir="out", launch_nproc_per_node=2, launch_grace=0)
    stage.variables["launch_args"].append("--save-on-sigterm")
    stage.start(4)
    assert stage.play("stop").returncode == 0
    record = stage.finish()
    assert (record["state"], [node["exit_code"] for node in record["nodes"]]) == ("stopped", [0, 0])
    assert (stage.workdir(lab.hosts[1]) / "out/rank-3").read_text() == "saved"
    stage.wait_until_clear()


def test_stop_does_not_wait_for_an_import(lab):
    stage = preloading(lab, {"slow": "import subprocess; subprocess.run(['sleep', '1000'])"})
    stage.attach()
    eventually(lambda: all((stage.workdir(host) / "imports").exists() for host in lab.hosts))
    assert stage.play("stop").returncode == 0
    assert (stage.finish()["state"], stage.record["warnings"]) == ("stopped", [])
    stage.wait_until_clear()


def test_stop_ends_what_outlived_both_supervisor_and_guard(lab):
    stage = preloading(lab).start(2)
    stage.kill(lab.hosts[1], "muster_node.supervisor.guard")
    stage.kill(lab.hosts[1], "muster_node.supervisor.main")
    assert stage.finish()["cause"]["id"] == "supervisor_died"
    assert stage.play("stop").returncode == 0
    stage.wait_until_clear()


@pytest.mark.slow
def test_a_hung_rank_is_named_with_its_stack(lab, torch_env):
    # Nothing is printed while torch is preloaded, which takes over 15 s on a busy machine.
    stage = Stage(lab, launch_venv=torch_env, launch_nproc_per_node=2, launch_hang_timeout=45, launch_preload="torch")
    stage.attach(launch_script=JOBS / "hang.py")
    cause = stage.finish()["cause"]
    assert (cause["id"], cause["rank"], "in load_batch" in cause["evidence"]) == ("hang", 2, True)
    assert (stage.output / "dumps/node-0/gloo_trace_rank_0").stat().st_size
    stage.wait_until_clear()


def test_the_command_file_still_runs_by_hand(lab):
    (lab.dir / "hello.py").write_text("import os, sys; print('rank', os.environ['RANK'], 'decimal' in sys.modules)")
    stage = Stage(lab, launch_script="hello.py", launch_preload="decimal")
    assert "rank 0 True" in stage.train().stdout
    by_hand = lab.hosts[1].run([shutil.which("bash"), stage.node_folder(lab.hosts[1]) / "command.sh"])
    assert (by_hand.returncode, by_hand.stdout) == (0, "rank 1 False\n")


@pytest.mark.slow
def test_workers_are_forked_under_slurm(make_lab):
    cluster = slurm_lab(make_lab)
    stage = preloading(cluster, launch_max_restarts=1, launch_time_limit=600).start(4)
    stage.tell(3, "os.kill(os.getpid(), 9)")
    assert [each["env"]["SLURM_PROCID"] for each in stage.started(4, attempt=2)] == ["0", "1", "2", "3"]
    assert forked(stage, range(4), attempt=2) == [True] * 4
    assert succeed(stage, range(4))["warnings"] == []
    assert (stage.workdir(cluster.hosts[0]) / "imports").read_text() == ".."


def test_torchrun_is_imported_once_for_a_job_that_may_restart(make_lab, torch_env):
    lab = make_lab(2)
    torchrun = {"launch_launcher": "torchrun", "launch_venv": torch_env}
    stage = Stage(lab, **torchrun, launch_max_restarts=2, launch_checkpoint_dir="out", launch_grace=600).start(2)

    def servers():
        return [each.pid for each in lab.hosts[1].processes() if "MUSTER_PRELOAD_LAUNCHER" in each.environ]

    server = min(servers())
    stage.tell(1, "os.kill(os.getppid(), signal.SIGKILL)")
    stage.started(2, attempt=2)
    stage.tell(1, "os.kill(os.getpid(), signal.SIGSEGV)")
    starts = stage.started(2, attempt=3)
    assert server in servers()
    assert {start["env"]["TORCHELASTIC_RUN_ID"] for start in starts} == {stage.name}
    stage.do([0, 1], "on_sigterm(lambda: (time.sleep(2), save(f'shard-{RANK}', 'saved'), sys.exit(0)))")
    assert stage.play("stop").returncode == 0
    record = stage.finish()
    assert [(each["cause"]["id"], each["cause"]["node"]) for each in record["restarts"]] == [
        ("terminated", "node-1"),
        ("segfault", "node-1"),
    ]
    assert ([node["exit_code"] for node in record["nodes"]], record["newest_save"]["whole"]) == ([0, 0], True)
    stage.wait_until_clear()
