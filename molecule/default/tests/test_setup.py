"""What the roles venv, smoke, nanogpt and nccl_tests leave on a node."""

import pytest
import testinfra

node = testinfra.get_host("podman://muster-1")


@pytest.fixture(scope="module")
def environment():
    """The one environment: no other role, and no second run, may have made another."""
    [folder] = node.check_output("ls -d /home/trainer/.muster/envs/*").splitlines()
    return folder


def as_trainer(command):
    return node.check_output("su trainer -c %s", command)


def test_the_user_imports_the_version_that_was_asked_for(environment):
    assert as_trainer(f"{environment}/bin/python -c 'import tabulate; print(tabulate.__version__)'") == "0.9.0"


def test_the_packages_command_runs(environment):
    assert as_trainer(f"echo a b | {environment}/bin/tabulate --format github").splitlines()[-1] == "| a | b |"


def test_the_nodes_own_python_is_left_alone():
    assert "No module named 'tabulate'" in node.run("python3 -c 'import tabulate'").stderr


def test_all_files_are_the_users_and_lie_in_muster_home():
    assert node.check_output("find /home/trainer ! -user trainer") == ""
    assert node.check_output("find /home/trainer /tmp -type f ! -path '/home/trainer/.muster/*'") == ""


def test_nanogpts_data_is_prepared_from_the_users_text():
    assert node.run("cmp /opt/stand-ins/text.txt /home/trainer/.muster/trees/*/data/*/train.bin").succeeded


def test_nccl_tests_was_not_built_beside_the_build_that_was_there():
    assert not node.file("/home/trainer/.muster/nccl-tests").exists
