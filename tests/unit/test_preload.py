"""Reading launch_preload."""

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.plugin_utils.config.settings import read_settings
from ansible_collections.muster.cluster.plugins.plugin_utils.launch.job import read_job
from ansible_collections.muster.cluster.plugins.plugin_utils.workloads.setup_plan import ROLES


def job(**variables):
    return read_job(read_settings(ROLES, {"launch_launcher": "direct"} | variables, lambda value: value))


@pytest.mark.parametrize("given", [["torch", "a.b"], "torch,a.b", "torch a.b", "[torch, a.b]", "torch, a.b, torch"])
def test_modules_are_a_list_or_a_string(given):
    assert job(launch_preload=given).preload == ["torch", "a.b"]


@pytest.mark.parametrize("name", ["flash-attn", "model.py", "src/model", "torch==2.13", ".model", "a..b", "__main__"])
def test_what_is_not_a_module_s_name_is_refused(name):
    with pytest.raises(MusterError, match="Write each module as after `import`"):
        job(launch_preload=["torch", name])


@pytest.mark.parametrize("variables", [{"launch_launcher": "torchrun"}, {"launch_command": "python train.py"}])
def test_other_launchers_are_refused(variables):
    with pytest.raises(MusterError, match="launch_launcher=direct"):
        job(launch_preload="torch", **variables)
