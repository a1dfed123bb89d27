"""health.yml on lab hosts."""

import json
import shutil
import sys

import yaml
from support import eventually, hardware, shared
from support.health import run_health
from support.inventories import write_inventory


def test_real_h100_nodes_with_a_port_down_a_slow_port_and_then_a_flap(make_lab, tmp_path):
    lab = make_lab(4)
    for host in lab.hosts:
        shutil.copytree(shared("field/sysfs-h100"), tmp_path / host.name)
        host.mount(tmp_path / host.name, "/sys/class/infiniband")
    (tmp_path / "node-1/mlx5_4/ports/1/state").write_text("1: DOWN\n")
    (tmp_path / "node-1/mlx5_4/ports/1/phys_state").write_text("2: Polling\n")
    (tmp_path / "node-2/mlx5_7/ports/1/rate").write_text("200 Gb/sec (2X NDR)\n")
    result = run_health(lab)
    assert {key: (finding["verdict"], finding["detail"]) for key, finding in result.alarms.items()} == {
        ("node-1", "ib_port_state"): ("fail", "mlx5_4 port 1 is Down (Polling); peers have 8 active ports"),
        ("node-2", "ib_link_rate"): ("fail", "mlx5_7 port 1 runs at 200 Gb/s where others reach 400"),
    }
    assert "--limit node-0,node-3" in result.stdout

    (tmp_path / "node-3/mlx5_9/ports/1/counters/link_downed").write_text("200\n")
    result = run_health(lab, args=["--limit", "@runs/health/usable-nodes.txt"])
    assert result.verdicts == {("node-3", "ib_link_flaps"): "fail"}
    assert len(json.loads((lab.dir / "runs/health/counters.json").read_text())["nodes"]) == 4


def test_a_cpu_cluster_passes_quietly_in_one_call_each_and_is_left_as_it_was(make_lab):
    lab = make_lab(2)
    before = sorted(lab.hosts[0].home.rglob("*"))
    result = run_health(lab, args=["-vvv"], env={"ANSIBLE_PYTHON_INTERPRETER": "/usr/bin/python3"})
    assert result.alarms == {}
    assert result.stdout.count("SSH: EXEC") == 2
    assert [word for word in ("[WARNING]", "skipping:", "changed: [") if word in result.stdout] == []
    assert sorted(lab.hosts[0].home.rglob("*")) == before


def test_an_unreachable_node_and_a_hung_driver_are_findings_beside_the_others(make_lab):
    lab = make_lab(3)
    lab.hosts[0].unplug()
    lab.hosts[1].install("nvidia-smi", "#!/bin/sh\nexec sleep 600\n")
    lab.hosts[1].install("dmesg", "#!/bin/sh\necho 'NVRM: Xid (PCI:0000:9b:00): 119, name={{ 7*7 }}, Timeout'\n")
    result = run_health(lab, {"health_timeout": 5})
    assert result.verdicts == dict.fromkeys(
        [("node-0", "node_reachable"), ("node-1", "gpu_driver"), ("node-1", "gpu_xid")], "fail"
    )
    assert "nvidia-smi did not answer within 5 s" in result.stdout
    assert "name={{ 7*7 }}" in result.stdout
    assert "--limit node-2" in result.stdout
    eventually(lambda: not lab.hosts[1].processes(), "the hung programs to be ended")


def test_a_node_off_the_fabric_is_named_in_one_call_or_in_two(make_lab):
    lab = make_lab(3)
    lab.hosts[1].unplug(management=False)
    inventory = write_inventory(lab.dir, source="hosts", hosts="node-[0-2]", ssh_args=f"-F {lab.ssh_config}")
    for result in (run_health(lab, inventory=inventory), run_health(lab, {"health_second_call": True})):
        assert result.verdicts == {("node-1", "fabric_reach"): "fail"}
        assert result.findings["node-0", "fabric_reach"]["verdict"] == "pass"


def test_a_live_run_is_left_alone_and_not_reported_as_a_leftover(make_lab):
    lab = make_lab(1)
    [host] = lab.hosts
    job = {"launch_name": "gpt", "launch_command": "echo $$ >~/pid; exec sleep 600", "launch_venv": sys.prefix}
    result = lab.playbook("train", job | {"launch_detach": True})
    assert result.returncode == 0, result.stdout
    pid = eventually(lambda: (host.home / "pid").exists() and (host.home / "pid").read_text().strip())
    host.install("dmesg", "#!/bin/sh\n")
    host.install("nvidia-smi", hardware.nvidia_smi(busy=[0], pid=pid))
    result = run_health(lab, {"health_checks": ["gpu_*"]})
    assert result.alarms == {}
    assert result.findings["node-0", "gpu_busy"]["detail"] == "in use by the run gpt"
    assert result.findings["node-0", "gpu_fabric_manager"]["verdict"] == "pass"
    assert ["sleep", "600"] in [process.argv for process in host.processes()]

    host.install("nvidia-smi", hardware.nvidia_smi(busy=[0], pid=1))
    assert run_health(lab, {"health_checks": ["gpu_*"]}).verdicts == {("node-0", "gpu_busy"): "warn"}


def test_variables_hold_by_host_and_a_bad_one_costs_only_its_host(make_lab):
    lab = make_lab(3)
    inventory = yaml.safe_load(lab.inventory.read_text())
    inventory["cluster"]["hosts"]["node-0"]["fabric_address"] = "{{ nowhere }}"
    inventory["cluster"]["hosts"]["node-1"]["health_expect"] = {"gpu_count": 8}
    inventory["cluster"]["hosts"]["node-2"] |= {"muster_scratch": "/mnt/small/ours", "fabric_address": "fd77::12"}
    lab.inventory.write_text(yaml.safe_dump(inventory))
    lab.hosts[2].small_disk("/mnt/small", "4m")
    assert run_health(lab, {"health_thresholds": {"disk_space": 0.1}}).verdicts == dict.fromkeys(
        [("node-0", "node_reachable"), ("node-1", "gpu_count"), ("node-2", "disk_space")], "fail"
    )


def test_a_misspelt_check_is_refused_before_any_node_is_called(lab):
    result = lab.playbook("health", args=["-e", "health_skip=gpu_xids"])
    assert result.returncode != 0
    assert "Did you mean gpu_xid?" in result.stdout
    assert "Probe the nodes" not in result.stdout


def test_the_probe_works_ad_hoc_without_root(lab):
    wrapper = (
        '#!/bin/sh\ncd /; HOME=/nonexistent exec setpriv --reuid=65534 --regid=65534 --clear-groups python3 "$@"\n'
    )
    lab.hosts[0].install("unprivileged", wrapper.replace("python3", "/usr/bin/python3"))
    lab.hosts[0].install("nvidia-smi", hardware.nvidia_smi(2))
    command = ["ansible", "node-0", "-i", lab.inventory, "-m", "muster.cluster.probe", "-a", "deep=true"]
    result = lab.run(command, {"ANSIBLE_PIPELINING": 1, "ANSIBLE_PYTHON_INTERPRETER": "/usr/local/bin/unprivileged"})
    assert result.returncode == 0, result.stdout
    deep = json.loads(result.stdout.partition("=>")[2])["deep"]
    assert [gpu["pcie_width"] for gpu in deep["gpus"]["vitals"]] == [16, 16]
