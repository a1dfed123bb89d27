"""Names that have no effect, and -e options that Ansible splits."""

import pytest
from ansible.parsing.splitter import parse_kv
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.module_utils.topology.placement import HOST_VARIABLES
from ansible_collections.muster.cluster.plugins.plugin_utils.config import typos
from ansible_collections.muster.cluster.plugins.plugin_utils.config.arguments import argument_warnings
from ansible_collections.muster.cluster.plugins.plugin_utils.config.settings import ROLES as ROLE_FOLDERS
from ansible_collections.muster.cluster.plugins.plugin_utils.config.settings import options
from ansible_collections.muster.cluster.plugins.plugin_utils.workloads.setup_plan import ROLES


def check(option, **variables):
    pairs = parse_kv(option)
    typos.check_all_named(pairs)
    return dict(typos.split_values(option, pairs, variables | pairs))


@pytest.mark.parametrize(
    ("option", "lost"),
    [
        ("launch_args=lr=1e-2 model.layers=[3]", "model.layers"),
        ("launch_args=lr=1e-2 epochs=hunter22", "epochs"),
        ("launch_name=a launch_args=lr=1 train_batch_size=8", "train_batch_size"),
        ("launch_extra_args=--config-name=big +seed=1", "+seed"),
        ("launch_env=A=1 B=hunter22", "B"),
        ("launch_command=make GPUS=8", "GPUS"),
        ("venv_packages=torch==2.13.0 numpy==2.1", "numpy"),
        ("nanogpt_args=n_layer=2 n_head=2", "n_head"),
    ],
)
def test_a_value_that_lost_a_part_is_found(option, lost):
    message = check(option)[lost]
    assert f"took {lost} for a variable" in message and "hunter22" not in message


@pytest.mark.parametrize(
    "option",
    [
        "launch_args='lr=1e-2 model.layers=[3]'",
        'launch_args="lr=1" mine=2',
        "launch_args=lr=1 launch_name=a mine=2",
        "mine=2 launch_args=lr=1",
        "mine=2 other.name=3",
        "launch_args=-v venv_python=3.12 ansible_user=amy",
        "launch_args=-v HF_TOKEN=x size=2",
        *(f"launch_args=-v {name}=1" for name in HOST_VARIABLES if not name.startswith("muster_")),
    ],
)
def test_several_variables_in_one_option_pass(option):
    assert check(option, launch_secrets=["HF_TOKEN"], launch_env={"SIZE": "{{ size }}"}) == {}


@pytest.mark.parametrize("file", ["job.yml", "examples/ddp/job.yaml", "job.json"])
def test_a_job_file_without_its_at_sign_is_named(file):
    with pytest.raises(MusterError, match=f"-e @{file}$"):
        check(file)


@pytest.mark.parametrize("option", ["launch_args=--key hunter22", "launch_script=train.py --key=hunter22", "hunter22"])
def test_words_without_a_name_are_refused_and_not_repeated(option):
    with pytest.raises(MusterError, match=r"-e (name=value|launch_\w+=\.\.\.)") as refusal:
        check(option)
    assert "hunter22" not in str(refusal.value)


@pytest.mark.parametrize("roles", [ROLES, ("common", "status"), ("stop",)])
def test_any_unknown_launch_name_gets_a_warning(roles):
    declared = [name for role in ROLE_FOLDERS.iterdir() for name in options(role.name) if name.startswith("launch_")]
    names = [*declared, "launch_result", "launch_autostop", "my_launch_flag"]
    typos.check_spelling("launch", names)
    (warning,) = typos.near_misses(roles, names)
    assert warning.startswith("launch_autostop is not a variable of Muster's, and has no effect")


def test_a_role_that_takes_no_launch_name_leaves_them_alone():
    assert typos.near_misses(("ofed",), ["launch_autostop"]) == []


def test_extra_variables_that_look_like_ours_get_one_warning_unless_something_uses_them():
    given = {"script": "a.py", "venv_wheels": "w", "venv_pakages": "x", "nodes": 2, "venv_root": "/v", "mine": 1}
    variables = given | {"launch_nodes": "{{ nodes }}", "launch_venv": "{{ venv_root }}/a"}
    script, wheels = typos.unused_extra_variables(ROLES, given, variables)
    assert script.startswith("script is not") and script.endswith("Did you mean launch_script?")
    assert wheels.startswith("venv_wheels is not")


@pytest.mark.parametrize("name", [name for name in HOST_VARIABLES if not name.startswith("muster_")])
def test_a_typo_in_a_host_variable_is_warned_of_although_the_plugin_sets_it(name):
    (warning,) = typos.near_misses(ROLES, [name.upper(), *HOST_VARIABLES])
    assert warning.endswith(f"Did you mean {name}?")


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"NCCL_DEBUG": "INFO", "HF_TOKEN": "x"}, ["NCCL_DEBUG"]),
        ({"NCCL_DEBUG": "INFO", "launch_env": {"NCCL_DEBUG": "{{ NCCL_DEBUG }}"}}, []),
        ({"launch_env": None, "WANDB_MODE": "offline", "KEY": "x", "launch_secrets": ["KEY"]}, ["WANDB_MODE"]),
        ({"launch_env": {"A": 1}, "\u00a0\u00a0B": 2}, ["B"]),
    ],
)
def test_environment_variables_outside_launch_env_are_warned_of(given, named):
    assert [warning.split()[0] for warning in typos.misplaced_environment(given, given)] == named


@pytest.mark.parametrize(
    ("value", "found"),
    [
        ("--key\u00a0hunter22", "a no-break space"),
        ("--a 1 \u2014key hunter22", "a typographic dash"),
        ("--key=\u201chunter22 b\u201d", "typographic quotes"),
        ("--a 1  # the rate\n--b 2", "#, which the program gets"),
        ("--a 1 > log.txt", ">, which the program gets"),
        ("--a 1 2>&1 | tee log", "2>&1, which the program gets"),
        (["--a", "--key hunter22"], "--key and its value in one item"),
    ],
)
def test_arguments_that_will_not_arrive_as_meant_are_warned_of(value, found):
    (warning,) = argument_warnings({"launch_args": value})
    assert warning.startswith(f"launch_args has {found}") and "hunter22" not in warning


@pytest.mark.parametrize(
    "value",
    [
        "--prompt 'a\u00a0b \u2014c > d' \\| \"#\"",
        "--n {{ n | int }} --color=#fff a>b it\u2019s",
        ["--a=b c", ">", "- x", 1],
        None,
    ],
)
def test_quoted_and_ordinary_arguments_get_no_warning(value):
    assert list(argument_warnings({"launch_args": value})) == []


def test_names_that_release_0_1_0_left_to_users_are_not_refused():
    names = ["launch_batch", "launch_patch", "launch_metric", "launch_extra_vars", "launch_notify_user"]
    typos.check_spelling("launch", names)
    assert len(typos.near_misses(["launch"], names)) == len(names)
