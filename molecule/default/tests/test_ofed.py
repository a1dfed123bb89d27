"""What the role ofed leaves on a node. The containers have no RDMA device, so the tools can only start."""

import pytest
import testinfra

LOAD_VERBS = "python3 -c \"import ctypes; ctypes.CDLL('libibverbs.so.1').ibv_get_device_list\""

# The podman backend answers in a fraction of the time that the Ansible one takes.
installed = testinfra.get_host("podman://muster-0")
checked = testinfra.get_host("podman://muster-1")


def test_a_program_can_load_the_verbs_library_as_nccl_does():
    assert installed.run(LOAD_VERBS).succeeded


def test_the_verbs_library_has_a_driver_for_mellanox_cards():
    assert installed.file("/etc/libibverbs.d/mlx5.driver").contains("driver mlx5")
    assert installed.run("python3 -c \"import ctypes; ctypes.CDLL('libmlx5.so.1')\"").succeeded


@pytest.mark.parametrize("tool", ["ibv_devinfo", "ibstat", "ib_write_bw"])
def test_the_tools_start(tool):
    result = installed.run(f"{tool} --help")
    assert "Usage" in result.stdout + result.stderr


def test_a_node_that_did_not_ask_gets_nothing():
    assert "cannot open shared object file" in checked.run(LOAD_VERBS).stderr
