"""The lab is what other tests take it for."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, eventually

BOOT_ID = "/proc/sys/kernel/random/boot_id"


def ssh(lab, host, command, *options):
    return lab.run(["ssh", "-F", lab.ssh_config, *options, host.name, command])


def connects(source, address):
    """Whether a host, or the lab's controller, reaches the sshd at an address."""
    return source.run(["timeout", "1", "bash", "-c", f": </dev/tcp/{address}/22"]).returncode == 0


def commands(host):
    return [process.argv for process in host.processes()]


def test_each_host_has_its_own_name_home_and_links(lab):
    for host in lab.hosts:
        result = ssh(lab, host, "hostname >name; getent hosts $(hostname); ls /sys/class/net")
        assert result.stdout.split() == ["127.0.1.1", host.name, "eth0", host.fabric_interface, "lo"]
        assert (host.home / "name").read_text() == f"{host.name}\n"
    first, second = lab.hosts
    assert first.fabric_interface != second.fabric_interface
    assert first.run(["test", "-e", second.home]).returncode == 1


def test_the_ipv6_fabric_is_the_only_path_between_hosts(lab):
    first, second = lab.hosts
    assert connects(first, second.fabric_address)
    assert first.run(["ip", "-4", "address", "show", first.fabric_interface]).stdout == ""
    assert connects(lab, second.address)
    assert not connects(first, second.address)
    assert not connects(lab, second.fabric_address)


def test_an_unknown_host_key_is_refused(lab):
    result = ssh(lab, lab.hosts[0], "true", "-o", "UserKnownHostsFile=/dev/null")
    assert "Host key verification failed" in result.stdout


def test_a_playbook_gets_its_variables_and_not_our_configuration(lab):
    play = lab.dir / "play.yml"
    task = "raw: 'echo {{ word }} {{ ansible_config_file is none }} >said'"
    play.write_text(f"- hosts: cluster\n  gather_facts: false\n  tasks: [{task}]")
    result = lab.playbook(play, {"word": "größe"})
    assert result.returncode == 0, result.stdout
    assert [(host.home / "said").read_text() for host in lab.hosts] == ["größe True\n"] * 2


def test_a_server_on_the_controllers_loopback_is_reached_from_there(lab):
    with lab.controller_network():
        server = socket.create_server(("127.0.0.1", 0))
    with server:
        lab.run(["bash", "-c", f"echo hello >/dev/tcp/127.0.0.1/{server.getsockname()[1]}"])
        with server.accept()[0] as client:
            assert client.recv(16) == b"hello\n"


def test_popen_gives_the_commands_own_process(lab):
    child = lab.popen(["bash", "-c", "trap 'exit 7' TERM; echo ready; sleep 600 & wait"])
    assert child.stdout.readline() == "ready\n"
    assert os.getpgid(child.pid) == child.pid
    child.terminate()
    assert child.wait() == 7


def test_a_command_that_overruns_is_killed_and_shows_its_output(lab):
    with pytest.raises(subprocess.TimeoutExpired, match="so far 2"):
        lab.hosts[0].run(["bash", "-c", "echo so far $((1 + 1)); sleep 600; :"], timeout=1)
    eventually(lambda: not lab.hosts[0].processes())


def test_processes_lists_one_hosts_own_and_orphans_are_reaped(lab):
    first, second = lab.hosts
    ssh(lab, first, "MARK=a=b setsid -f sleep 600 >/dev/null 2>&1")
    eventually(lambda: commands(first) == [["sleep", "600"]])
    [process] = first.processes()
    assert process.environ["MARK"] == "a=b"
    assert second.processes() == []
    os.kill(process.pid, signal.SIGKILL)
    eventually(lambda: not Path(f"/proc/{process.pid}").exists())


def test_unplugging_drops_packets_on_the_chosen_link_only(make_lab):
    lab = make_lab()
    first, second = lab.hosts
    second.unplug(management=False)
    assert not connects(first, second.fabric_address)
    assert connects(lab, second.address)
    second.unplug()
    assert not connects(lab, second.address)
    states = [f"/sys/class/net/{name}/operstate" for name in ("eth0", second.fabric_interface)]
    assert second.run(["cat", *states]).stdout.split() == ["up", "up"]
    second.plug()
    eventually(lambda: connects(first, second.fabric_address) and connects(lab, second.address))


def test_a_reboot_ends_processes_and_changes_the_boot_id(lab):
    first, second = lab.hosts
    before = [host.run(["cat", BOOT_ID]).stdout for host in lab.hosts]
    first.run(["setsid", "-f", "sleep", "600"])
    first.reboot()
    assert first.processes() == []
    after = ssh(lab, first, f"cat {BOOT_ID}")
    assert after.returncode == 0
    assert after.stdout not in before
    assert second.run(["cat", BOOT_ID]).stdout == before[1]


def test_mounts_and_programs_are_visible_on_one_host_only(make_lab, tmp_path):
    lab = make_lab()
    first, second = lab.hosts
    (tmp_path / "devices/mlx5_lab").mkdir(parents=True)
    (tmp_path / "type").write_text("32\n")
    first.mount(tmp_path / "devices", "/sys/class/infiniband")
    first.mount(tmp_path / "type", f"/sys/class/net/{first.fabric_interface}/type")
    first.mount(tmp_path / "type", "/mnt/lab/deep/file")
    first.install("lab-smi", "#!/bin/sh\necho stand-in\n")
    look = "ls /sys/class/infiniband; cat /sys/class/net/fab*/type /mnt/lab/deep/file; lab-smi"
    assert ssh(lab, first, look).stdout.split() == ["mlx5_lab", "32", "32", "stand-in"]
    assert not {"mlx5_lab", "32", "stand-in"} & set(ssh(lab, second, look).stdout.split())
    assert not Path("/mnt/lab").exists()


def test_a_small_disk_fills_up(lab):
    host = lab.hosts[0]
    host.small_disk(host.home / "disk", "1m")
    assert "No space left" in ssh(lab, host, "head -c 2M /dev/zero >disk/file").stdout
    assert list((host.home / "disk").iterdir()) == []


def test_a_slow_link_still_carries_packets(make_lab):
    first, second = make_lab().hosts
    first.slow(8)
    assert "rate 8Mbit" in first.run(["tc", "qdisc", "show", "dev", first.fabric_interface]).stdout
    assert connects(first, second.fabric_address)


def test_two_labs_are_isolated_and_a_home_can_be_shared(lab, make_lab):
    other = make_lab(["a", "b"], shared_home=True)
    assert other.hosts[0].address == lab.hosts[0].address
    ssh(other, other.hosts[0], "hostname >note")
    assert ssh(other, other.hosts[1], "cat note").stdout == "a\n"
    assert ssh(lab, lab.hosts[0], "hostname").stdout == "node-0\n"


def running(text):
    """The command lines on this machine that contain a text."""
    listing = subprocess.run(["ps", "-eww", "-o", "args="], capture_output=True, errors="replace", check=True)
    return [line for line in listing.stdout.splitlines() if text in line]


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.usefixtures("lab")  # for its skip where no lab can run
def test_nothing_outlives_the_owner(killed):
    script = """
        ssh -n -M -o ControlPersist=600 -S ~/master node-0 'setsid -f tail -F ~/absent &>/dev/null'
        echo ~
        read -r status
        exit $status
    """
    with subprocess.Popen(
        [sys.executable, "-m", "lab", "--hosts=1", "--", "bash", "-c", script],
        cwd=ROOT / "tests",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as owner:
        folder = Path(owner.stdout.readline().strip()).parents[1]
        for program in ("ssh:", "sshd:", "tail"):
            eventually(lambda program=program: any(line.startswith(program) for line in running(str(folder))), program)
        if killed:
            owner.kill()
        else:
            print(3, file=owner.stdin, flush=True)
        assert owner.wait() == (-signal.SIGKILL if killed else 3)
        eventually(lambda: not folder.exists(), "the lab's folder to go")
        eventually(lambda: not running(str(folder)), "the lab's processes to end")
