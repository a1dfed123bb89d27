"""Reading the launch_* variables and dstack task files, and the forms that are refused."""

import re

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.plugin_utils.config.settings import ROLES as ROLE_FOLDERS
from ansible_collections.muster.cluster.plugins.plugin_utils.config.settings import options, read_settings
from ansible_collections.muster.cluster.plugins.plugin_utils.config.typos import check_spelling, near_misses
from ansible_collections.muster.cluster.plugins.plugin_utils.launch.job import read_job
from ansible_collections.muster.cluster.plugins.plugin_utils.launch.launchers import LAUNCHERS
from ansible_collections.muster.cluster.plugins.plugin_utils.launch.secrets import read_secrets
from ansible_collections.muster.cluster.plugins.plugin_utils.launch.validation import check_command
from ansible_collections.muster.cluster.plugins.plugin_utils.workloads.setup_plan import ROLES, check_job_is_named


def job(**variables):
    return read_job(read_settings(ROLES, variables, lambda value: value))


def task(tmp_path, text, **variables):
    (tmp_path / "task.yml").write_bytes(text.encode())
    return job(launch_task=str(tmp_path / "task.yml"), **variables)


@pytest.mark.parametrize(
    "given",
    [
        ["--lr", 0.1, "a b"],
        "--lr 0.1 'a b'",
        "--lr 0.1 \\\n 'a b'",
        '["--lr", 0.1, "a b"]',
        "['--lr', '0.1', 'a b']",
        "[--lr,0.1,a b]",
    ],
)
def test_arguments_are_a_list_or_a_string(given):
    assert job(launch_args=given).args == ["--lr", "0.1", "a b"]


def test_values_may_be_given_as_text():
    typed = job(launch_detach="yes", launch_replicate="false", launch_grace="5", launch_gpus="0, 2", launch_secrets="A")
    assert (typed.gpus, typed.settings["launch_secrets"]) == ([0, 2], ["A"])
    assert [typed.settings[f"launch_{name}"] for name in ("detach", "replicate", "grace")] == [True, False, 5]


@pytest.mark.parametrize("given", [["A", "B"], "A,B", "A, B,", "[A,B]", '["A", "B"]'])
@pytest.mark.parametrize(
    ("role", "name"), [("launch", "launch_secrets"), ("fetch", "fetch_paths"), ("logs", "logs_nodes")]
)
def test_any_list_may_be_one_string(role, name, given):
    assert read_settings((role,), {name: given}, lambda value: value)[name] == ["A", "B"]


def test_brackets_that_make_no_list_stay_text():
    assert job(launch_args="[a] --b").args == ["[a]", "--b"]
    assert job(launch_args="[no, 1.10]").args == ["no", "1.10"]
    assert read_settings(("fetch",), {"fetch_paths": "[0-9]*.pt"}, lambda value: value)["fetch_paths"] == ["[0-9]*.pt"]


def test_a_boolean_in_the_environment_is_spelt_as_its_reader_needs():
    env = job(launch_env={"NCCL_IB_DISABLE": True, "TOKENIZERS_PARALLELISM": False}).env
    assert env == {"NCCL_IB_DISABLE": "1", "TOKENIZERS_PARALLELISM": "false"}


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"launch_script": "a.py", "launch_command": "true"}, "both set"),
        ({"launch_script": "train.py --lr 1"}, "Put arguments in launch_args"),
        ({"launch_time_limit": "2h"}, 'launch_time_limit is "2h", but it must be a number of seconds.'),
        ({"launch_nodes": "two", "launch_detach": "ja"}, 'a whole number.\nlaunch_detach is "ja", but it must be true'),
        ({"launch_env": ["A=1"]}, "launch_env must hold names with values"),
        ({"launch_launcher": "srun"}, "must be one of: torchrun"),
        ({"launch_name": "../up"}, "launch_name"),
        ({"launch_name": "health"}, "is taken"),
        ({"launch_args": "it's"}, "launch_args cannot be split"),
        ({"launch_args": ["--eval_strategy", False]}, "no and off, which YAML reads alike"),
        ({"launch_args": ["x"] * 5000}, "past the limit"),
        ({"launch_env": {"RANK": 1}}, "may not set RANK"),
        ({"launch_env": {"A B": 1}}, "launch_env has the name"),
        ({"launch_gpus": [0, 0]}, "different GPU indices"),
        ({"launch_checkpoint_dir": "/data"}, "inside the working folder"),
        ({"launch_peer_timeout": "nan"}, "launch_peer_timeout must be"),
        ({"launch_command": "true", "launch_args": "-v"}, 'Put "$@"'),
        ({"launch_launcher_args": "--num_machines=1"}, "one world"),
        ({"launch_slurm_options": "--gpus-per-task=1"}, "NCCL then crashes"),
        ({"launch_slurm_options": "--ntasks-per-g=1"}, "NCCL then crashes"),
        ({"launch_slurm_options": "--signal=USR1@60"}, "would kill the ranks"),
        ({"launch_slurm_options": ["--qos=a\nrm -rf ~"]}, "--name=value"),
    ],
)
def test_a_refusal_names_the_cause(variables, message):
    with pytest.raises(MusterError, match=re.escape(message)):
        job(**variables)


def test_each_choice_of_launcher_has_a_row_and_its_templates():
    assert list(LAUNCHERS) == options("launch")["launch_launcher"]["choices"]
    templates = ROLE_FOLDERS / "launch/templates"
    for name, launcher in LAUNCHERS.items():
        assert (templates / f"{name}.sh.j2").exists()
        assert (templates / f"{name}_worker.sh.j2").exists() == launcher.has_worker_script


def test_a_near_miss_is_refused_and_the_user_s_own_names_are_not():
    check_spelling("launch", ["launch_template_id", "launch_date", "launch_script"])
    with pytest.raises(MusterError, match="Did you mean launch_script"):
        check_spelling("launch", ["launch_scirpt"])


@pytest.mark.parametrize("meant", ["launch_script", "venv_requirements", "muster_output", "train_workload"])
def test_a_typo_anywhere_in_a_name_is_warned_of_unless_the_name_is_set_too(meant):
    for typo in (meant[1:], meant[:-1], meant.upper(), meant.replace("_", "-")):
        (warning,) = near_misses(ROLES, [typo, "venv_path", "train_data", "launch_name"])
        assert warning.startswith(typo) and warning.endswith(f"Did you mean {meant}?")
        assert bool(near_misses(ROLES, [typo, meant])) == typo.startswith("launch_")


def test_no_role_takes_another_role_s_variable_for_a_typo():
    roles = [folder.name for folder in ROLE_FOLDERS.iterdir()]
    for role in roles:
        others = {name for other in roles for name in options(other)} - options(role).keys()
        assert not near_misses([role], others)


def test_a_folder_with_nothing_to_run_is_refused_unless_a_workload_is_named():
    with pytest.raises(MusterError, match="nothing says what to run"):
        check_job_is_named(job(launch_src=".").settings, ["launch_src"])
    assert check_job_is_named(job(launch_src=".").settings, ["launch_src", "train_workload"]) is None


def test_a_secret_s_value_may_not_go_into_an_argument_or_a_message():
    with pytest.raises(MusterError, match="launch_args holds the value of the secret KEY") as refusal:
        read_secrets(job(launch_secrets=["KEY"], launch_args="--key=hunter22"), {"KEY": "hunter22"}.get)
    assert "hunter22" not in str(refusal.value)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("torchrun --nproc-per-node=8 train.py", "no --nnodes"),
        ("cd x && A=1 python3 -m torch.distributed.run --standalone t.py", "no --nnodes"),
        ("accelerate launch --multi_gpu \\\n train.py", "no --machine_rank"),
        ("source env; srun python train.py", "Take out srun"),
    ],
)
def test_a_command_that_would_train_alone_is_refused(command, message):
    with pytest.raises(MusterError, match=message):
        check_command(command, nodes=2, under_slurm=True)


@pytest.mark.parametrize(
    "command",
    ["torchrun \\\n --nnodes=$MUSTER_NODES t.py", "torchrun $FLAGS t.py", "echo torchrun it", "# torchrun t.py\ntrue"],
)
def test_other_commands_pass(command):
    assert check_command(command, nodes=2, under_slurm=True) is None


def test_a_task_file_gives_our_variables_and_the_user_s_win(tmp_path):
    text = "\ufefftype: task\nname: gpt\nnodes: '2'\npython: 3.12\nmax_duration: 2h\nbackends: [crusoe]\n"
    text += "env: [LR=0.1, A=b=c, HF_TOKEN]\ncommands:\n  - python t.py  # train\n"
    (tmp_path / "t.py").touch()
    read = task(tmp_path, text.replace("\n", "\r\n"), launch_name="mine", launch_env={"LR": 2})
    assert (read.env, read.task.ignored, list(read.task.scripts)) == ({"LR": "2", "A": "b=c"}, ["backends"], ["t.py"])
    expected = {"launch_name": "mine", "launch_nodes": 2, "launch_time_limit": 7200, "launch_secrets": ["HF_TOKEN"]}
    assert read.settings.items() >= expected.items()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("user: root", "cannot honour `user`"),
        ("volumes: [/mnt/data:/data]", "only at its own path"),
        ("stop_criteria: first-done", "`stop_criteria` is 'first-done'"),
        ("env: {KEY: 'Bearer ${{ secrets.other }}'}", "only dstack can fill in"),
        ("nodes: 0..2", "`nodes` must be"),
        ("type: fleet", "goes to provision.yml"),
    ],
)
def test_what_would_change_a_task_s_result_is_refused(tmp_path, line, message):
    with pytest.raises(MusterError, match=re.escape(message)):
        task(tmp_path, f"type: task\ncommands: ['true']\n{line}\n")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"launch_checkpoint_marker": "DONE"}, "launch_checkpoint_marker needs launch_checkpoint_dir"),
        ({"launch_fresh": True}, "launch_fresh needs launch_checkpoint_dir"),
        ({"launch_checkpoint_dir": "out", "launch_checkpoint_marker": ""}, "must be a file's name inside a save"),
        ({"launch_checkpoint_dir": "out", "launch_checkpoint_marker": "/out/DONE"}, "must be a file's name"),
        ({"launch_checkpoint_dir": "out", "launch_args": "--from {checkpoint}"}, "only in launch_resume_args"),
    ],
)
def test_checkpoint_options_that_would_have_no_effect_are_refused(variables, message):
    with pytest.raises(MusterError, match=message):
        job(launch_script="train.py", **variables)
