"""Check the effect of launch_port, launch_stop_criteria and launch_allow_busy_gpus on lab hosts."""

import sys

from support import hardware
from support.stage import Stage

LISTEN = "import socket, time; s = socket.create_server(('::', {port}), family=socket.AF_INET6, dualstack_ipv6=True); "
LISTEN += "print('listening', flush=True); time.sleep(600)"


def test_launch_port_is_the_rendezvous_port_and_master_done_stops_the_other_nodes(lab):
    stage = Stage(lab, launch_port=23456, launch_stop_criteria="master-done").start(2)
    assert [start["env"]["MASTER_PORT"] for start in stage.events("start")] == ["23456"] * 2

    stage.tell(0, "sys.exit(0)")  # rank 1 would run for ever

    assert stage.finish()["state"] == "succeeded"
    stage.wait_until_clear()


def test_a_launch_port_that_is_in_use_is_refused(lab):
    listener = lab.hosts[0].popen([sys.executable, "-c", LISTEN.format(port=23457)])
    try:
        assert listener.stdout.readline() == "listening\n"
        result = Stage(lab, launch_port=23457).train("--check")
    finally:
        listener.kill()
        listener.wait()
    assert result.returncode != 0
    assert "launch_port 23457 is not free on node-0" in result.stdout


def test_a_busy_gpu_blocks_the_launch_unless_launch_allow_busy_gpus_is_set(make_lab):
    lab = make_lab(hosts=1)
    lab.hosts[0].install("nvidia-smi", hardware.nvidia_smi(gpus=2, busy=[1]))
    stage = Stage(lab)

    refused = stage.train("--check")
    allowed = stage.train("--check", launch_allow_busy_gpus=True)

    assert refused.returncode != 0
    assert "GPU 1 is held by" in refused.stdout
    assert allowed.returncode == 0, allowed.stdout
    assert "2 workers on 1 node" in allowed.stdout
