"""exec.yml, `muster exec` and `muster ssh`, on live and ended runs, over SSH and through Slurm."""

import os
import shlex
import signal
import socket
import sys

import pytest
from support import eventually, require
from support.command import ENV, MUSTER, muster, start_muster
from support.slurm import ask, slurm_lab
from support.stage import Stage

SERVER = (
    "import socket; s = socket.create_server(('{}', 6006)); print('listening', flush=True); "
    "s.accept()[0].sendall(socket.gethostname().encode())"
)
# A second signal reaches Ansible's worker just before it passes the first one on, as happens on a busy machine.
SIGNAL_ARRIVES_AGAIN = """
import os
def killpg(group, number, killpg=os.killpg):
    if group == os.getpid():
        os.kill(group, number)
    killpg(group, number)
os.killpg = killpg
"""


@pytest.fixture(scope="module")
def live(lab):
    stage = Stage(lab, launch_detach=True, launch_checkpoint_dir="out", launch_env={"FLAVOUR": "a 'b'"})
    assert stage.train().returncode == 0
    stage.started(2, attempt=1)
    return stage


def sleepers(host):
    return [each for each in host.processes() if each.argv == ["sleep", "1234"]]


def read_through_forward(lab, *words, address="localhost"):
    login = start_muster(lab, "ssh", *words, "-L", "7007:6006", "--", "python", "-c", SERVER.format(address))
    eventually(lambda: "listening" in login.log.read_text() or login.poll() is not None, "the server")
    assert "http://localhost:7007" in login.log.read_text()
    with lab.controller_network(), socket.create_connection(("127.0.0.1", 7007), timeout=60) as connection:
        answer = connection.recv(100).decode()
    assert login.wait(timeout=60) == 0, login.log.read_text()
    with lab.controller_network(), pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", 7007))
    return answer


def test_equal_outputs_are_folded_and_the_run_is_left_alone(lab, live):
    line = 'echo "$FLAVOUR {{ x }} ${PWD##*/}"; command -v python >&2; env | grep -F "/runs/$MUSTER_NAME/" || true'
    result = muster(lab, "exec", "--", line)
    assert result.returncode == 0, result.stdout
    expected = ["--- node-0 and node-1 ---", f"a 'b' {{{{ x }}}} {live.name}", f"{sys.prefix}/bin/python"]
    assert result.stdout.splitlines() == expected
    assert [path.name for path in (lab.hosts[0].home / ".muster/runs").iterdir()] == [live.name]
    assert not live.state(lab.hosts[0])["ending"]


def test_the_playbook_labels_outputs_that_differ_and_fails_with_a_node(lab, live):
    result = live.play("exec", exec_command="echo I am $MUSTER_NODE; exit $((MUSTER_NODE_RANK * 9))")
    assert result.returncode != 0
    assert "--- node-0 ---\nI am node-0\n--- node-1 (exit code 9) ---\nI am node-1\n" in result.stdout


def test_a_node_that_hangs_hides_no_output_and_ctrl_c_ends_its_command(lab, live):
    run = start_muster(lab, "exec", "--", "echo done; ((MUSTER_NODE_RANK == 0)) || sleep 1234")
    eventually(lambda: "Waiting for node-1." in run.log.read_text() or run.poll() is not None, "node-0's output")
    assert "--- node-0 ---\ndone\n" in run.log.read_text()
    eventually(lambda: sleepers(lab.hosts[1]), "the command")
    os.killpg(run.pid, signal.SIGINT)
    run.wait(timeout=60)
    eventually(lambda: not sleepers(lab.hosts[1]), "the command to end")


@pytest.mark.parametrize(
    "number",
    [signal.SIGTERM, pytest.param(signal.SIGHUP, marks=pytest.mark.slow)],
    ids=["repeated signals", "closed terminal"],
)
def test_the_command_ends_however_the_controller_does(lab, live, tmp_path, number):
    (tmp_path / "sitecustomize.py").write_text(SIGNAL_ARRIVES_AGAIN)
    env = {"PYTHONPATH": f"{ENV['PYTHONPATH']}:{tmp_path}"}
    run = start_muster(lab, "exec", "--node", "1", "--", "sleep 1234", env=env)
    eventually(lambda: sleepers(lab.hosts[1]), "the command")
    os.killpg(run.pid, number)
    run.wait(timeout=60)
    eventually(lambda: not sleepers(lab.hosts[1]), "the command to end")


def test_a_time_limit_and_a_flood(lab, live):
    result = muster(lab, "exec", "--node", "1", "--timeout", "3", "--", "head -c 3000000 /dev/zero; sleep 1234")
    assert result.returncode == 255
    assert "--- node-1 (timed out) ---" in result.stdout
    assert " left out]" in result.stdout
    assert "node-0" not in result.stdout
    assert not sleepers(lab.hosts[1])


def test_ssh_passes_input_output_and_the_exit_code(lab, live):
    result = muster(lab, "ssh", "--node", "node-1", input="pwd; echo $FLAVOUR; exit 4\n")
    assert (result.returncode, result.stdout) == (4, f"{live.workdir(lab.hosts[1])}\na 'b'\n")


def test_a_shell_on_a_terminal_keeps_the_runs_environment_after_bashrc(lab, live):
    (lab.hosts[0].home / ".bashrc").write_text("cd /; export PATH=/usr/bin:/bin FLAVOUR=other; alias mine='echo yes'\n")
    command = shlex.join([*MUSTER, "ssh", "-i", str(lab.inventory)])
    keys = 'echo "<$PWD $FLAVOUR $(command -v python) $(mine)>"; exit 3\n'
    result = lab.run(["script", "--quiet", "--return", "--command", command, "/dev/null"], ENV, input=keys)
    (lab.hosts[0].home / ".bashrc").unlink()
    assert f"<{live.workdir(lab.hosts[0])} a 'b' {sys.prefix}/bin/python yes>" in result.stdout
    assert (result.returncode, f"({live.name}) " in result.stdout) == (3, True)


def test_a_port_is_forwarded_while_the_command_runs(lab, live):
    assert read_through_forward(lab, "--node", "1") == "node-1"


def test_an_ended_run_of_the_first_release_and_an_unreachable_node(lab, live):
    assert live.play("stop").returncode == 0
    (live.node_folder(lab.hosts[0]) / "environment.sh").unlink()  # that release wrote none
    lab.hosts[1].stop_sshd()
    result = muster(lab, "exec", live.name, "--", "pwd; command -v python")
    assert f"--- node-0 ---\n{live.workdir(lab.hosts[0])}\n{sys.prefix}/bin/python\n" in result.stdout
    assert (result.returncode, "no result from node-1" in result.stdout) == (255, True)


def test_nodes_without_runs_use_the_home_and_get_no_file(make_lab):
    lab = make_lab(1)
    result = muster(lab, "exec", "--", "pwd; exit 6")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (6, str(lab.hosts[0].home))
    assert not (lab.hosts[0].home / ".muster").exists()


@pytest.mark.slow
def test_refusals_check_mode_and_the_printed_login(make_lab):
    lab = make_lab(2)
    stage = Stage(lab, launch_script=None, launch_args=None, launch_command="true", launch_nodes=1)
    assert stage.train().returncode == 0
    assert "exec_command is not set" in stage.play("exec").stdout
    assert "no node node-1 to run on" in stage.play("exec", exec_command="true", exec_nodes="node-1").stdout
    assert "not a port" in stage.play("ssh", exec_forward="70000").stdout
    preview = stage.play("exec", "--check", exec_command="touch made", exec_timeout=9).stdout
    assert "is not on node-1" in preview
    assert "Would run on node-0: touch made" in preview
    assert not (stage.workdir(lab.hosts[0]) / "made").exists()
    login = stage.play("ssh", exec_command="touch made").stdout.partition("a shell on node-0:\n")[2].splitlines()[0]
    assert lab.run(["sh", "-c", login]).returncode == 0
    assert (stage.workdir(lab.hosts[0]) / "made").exists()


@pytest.mark.slow
def test_with_become_both_run_as_the_user_who_owns_the_run(make_lab, tmp_path):
    require("sudo")
    lab = make_lab(1)
    (tmp_path / "sudoers").write_text("ALL ALL=(ALL) NOPASSWD: ALL\n")
    lab.hosts[0].add_user()
    lab.hosts[0].mount(tmp_path / "sudoers", "/etc/sudoers")
    stage, login = (
        Stage(lab, launch_script=None, launch_args=None, launch_command="true"),
        ("-b", "-e", "ansible_user=trainer"),
    )
    assert stage.train(*login).returncode == 0
    for subcommand in ("exec", "ssh"):
        result = muster(lab, subcommand, *login, "--", "echo $(whoami) $PWD")
        assert result.stdout.endswith(f"root {stage.workdir(lab.hosts[0])}\n"), result.stdout


@pytest.mark.slow
def test_under_slurm_a_live_job_gets_steps_and_an_ended_one_the_login_node(make_lab):
    lab = slurm_lab(make_lab)
    stage = Stage(lab, launch_detach=True)
    assert stage.train().returncode == 0
    eventually(lambda: len(stage.events("start")) == 4, "the workers")

    apart = muster(lab, "exec", "--", "echo $(hostname) $MUSTER_NODE_RANK $CUDA_VISIBLE_DEVICES ${PWD##*/}")
    assert apart.stdout == f"--- gpu01 ---\ngpu01 0 0,1 {stage.name}\n--- gpu02 ---\ngpu02 1 0,1 {stage.name}\n"
    alike = muster(lab, "exec", "--", "exit 3")
    assert (alike.returncode, alike.stdout) == (3, "--- gpu01 and gpu02 (exit code 3, no output) ---\n")
    assert muster(lab, "exec", "--timeout", "2", "--", "sleep 1234").returncode == 255
    eventually(lambda: not sleepers(lab.hosts[1]), "the step to end")
    assert read_through_forward(lab, "--node", "gpu02", address="") == "gpu02"
    command = shlex.join([*MUSTER, "ssh", "-i", str(lab.inventory), "--", "tty; hostname"])
    on_terminal = lab.run(["script", "--quiet", "--command", command, "/dev/null"], ENV).stdout
    assert "/dev/pts/" in on_terminal
    assert "gpu01" in on_terminal
    assert ask(lab, "squeue", "-h", "-o", "%T") == "RUNNING"

    assert stage.play("stop").returncode == 0
    ended = muster(lab, "exec", "--", "echo $(hostname) ${PWD##*/}")
    assert ended.stdout.splitlines()[1:] == ["--- login ---", f"login {stage.name}"]
