"""What the keys of a dstack task mean. The expected values are those of dstack 0.22.5."""

import os
import re
import subprocess
from types import SimpleNamespace

import pytest
import yaml
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.module_utils.metrics.hardware import IdleTimer
from ansible_collections.muster.cluster.plugins.plugin_utils.config.settings import read_settings
from ansible_collections.muster.cluster.plugins.plugin_utils.launch.description import command_line, describe_job
from ansible_collections.muster.cluster.plugins.plugin_utils.launch.dstack_nodes import fit_to_task
from ansible_collections.muster.cluster.plugins.plugin_utils.launch.job import read_job
from ansible_collections.muster.cluster.plugins.plugin_utils.launch.model import ProbedHost
from ansible_collections.muster.cluster.plugins.plugin_utils.launch.secrets import read_secrets
from ansible_collections.muster.cluster.plugins.plugin_utils.launch.validation import check_command
from ansible_collections.muster.cluster.plugins.plugin_utils.workloads.setup_plan import ROLES

GROUPS = """
groups:
  - {name: head, commands: [echo head], resources: {cpu: 2}}
  - {name: workers, nodes: 2, commands: [echo worker, echo again], resources: {gpu: 'H100:4'}}
"""


@pytest.fixture
def task(tmp_path):
    def read(text, **variables):
        has_commands = re.search("(?m)^(commands|groups):", text)
        (tmp_path / "task.yml").write_text(f"type: task\n{'' if has_commands else 'commands: [train]'}\n{text}\n")
        variables["launch_task"] = str(tmp_path / "task.yml")
        return read_job(read_settings(ROLES, variables, lambda value: value), variables)

    return read


def output(job, rank=0, **options):
    env = os.environ | {"MUSTER_NODE_RANK": str(rank)} | options.pop("env", {})
    return subprocess.run(["bash", "-c", job.command], env=env, capture_output=True, text=True, **options).stdout


def probed(job, gpus, name="NVIDIA H100 80GB HBM3", vendor="nvidia", home="/root", slurm=None, **variables):
    devices = [{"index": index, "name": name, "memory_mib": 81559} for index in range(gpus)]
    facts = {
        "hardware": {"gpus": {"vendor": vendor, "devices": devices}},
        "paths": {"login_home": home},
        "slurm": slurm,
    }
    return ProbedHost(job=job, host_variables=variables, facts=facts, setup=[], volatile=set())


def fitted(job, *counts, **options):
    hosts, warnings = fit_to_task({f"n{rank}": probed(job, count, **options) for rank, count in enumerate(counts)})
    return SimpleNamespace(jobs=[each.job for each in hosts.values()], warnings=" ".join(warnings))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("python: 3.10", {"venv_python": "3.10"}),
        ("python: 3.12", {"venv_python": "3.12"}),
        ("max_duration: 90 m", {"launch_time_limit": 5400}),
        *((f"max_duration: {off}", {"launch_time_limit": None}) for off in ("off", "'off'", "true", "0")),
        *((f"stop_duration: {time}", {"launch_save_grace": 300}) for time in ("off", "0", "10s", "1h")),
        ("retry: true", {"launch_max_restarts": 1000}),
        ("retry: {duration: 2h}", {"launch_max_restarts": 1000}),
        ("retry: {on_events: [error]}", {"launch_max_restarts": 1000}),
        ("retry: {on_events: [no-capacity, interruption], duration: 1h}", {"launch_max_restarts": 0}),
        ("retry: false", {"launch_max_restarts": 0}),
        (
            "utilization_policy: {min_gpu_utilization: 10, time_window: 1h}",
            {"launch_idle_percent": 10, "launch_idle_timeout": 3600},
        ),
        (GROUPS, {"launch_nodes": 3}),
    ],
)
def test_keys_become_variables(task, text, expected):
    assert task(text).settings.items() >= expected.items()


def test_a_variable_wins_even_at_its_default(task):
    job = task("retry: true\nstop_criteria: master-done", launch_max_restarts=0, launch_stop_criteria="all-done")
    assert (job.settings["launch_max_restarts"], job.settings["launch_stop_criteria"]) == (0, "all-done")


def test_harmless_keys_change_nothing(task):
    harmless = "shell: bash\nnvcc: false\ndocker: false\ndstack: false\nrepos: []\nfiles: []\nprivileged: true\nuser:"
    job = task(harmless)
    assert (job.settings, fitted(job, 8).warnings, job.task.needs_nvcc) == (task("").settings, "", False)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("stop_duration: 1h", "`stop_duration` has no effect.*launch_save_grace to save, which is 300 s"),
        ("retry: true", "unless launch_spares"),
        ("ports: [8265]", "muster ssh -L"),
        ("groups: [{commands: [a], ports: [1]}]", "muster ssh -L"),
        ("groups: [{commands: [a]}]\nresources: {gpu: 1}", "beside `groups` has no effect"),
        ("image: x\nprivileged: true", "--privileged in launch_runtime_args"),
        ("image: x\ncommands: [apt-get install -y git]", "run as the login user"),
        ("regions: [x]\nresources: {disk: 1TB, shm_size: 8GB}", "already exist: regions and resources.disk.$"),
        ("resources: {gpu: 'A100:8'}", r"GPUs of n0 \(NVIDIA H100 80GB HBM3\) are not those"),
        ("resources: {gpu: '141GB..:8'}", "are not those"),
        ("resources: {gpu: amd}", "are not those"),
        ("resources: {gpu: 'nvidia:A100,H100:80GB:8'}", "^$"),
    ],
)
def test_what_does_less_than_in_dstack_is_said(task, text, warning):
    assert re.search(warning, fitted(task(text), 8, home="/home/ubuntu").warnings)


@pytest.mark.parametrize(
    ("gpu", "warns"),
    [("amd", False), ("'AMD:MI300X:8'", False), ("MI300X", False), ("nvidia", True), ("'amd:MI250X'", True)],
)
def test_the_vendor_is_compared_with_the_nodes(task, gpu, warns):
    warnings = fitted(task(f"resources: {{gpu: {gpu}}}"), 8, name="AMD Instinct MI300X", vendor="amd").warnings
    assert ("are not those" in warnings) == warns


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("docker: true", "the node's own Docker"),
        ("schedule: {cron: '0 0 * * *'}", "from cron"),
        ("comands: [a]", "`comands`. Check the spelling"),
        ("resources: {gpus: 2}", "`resources.gpus`"),
        ("image: x\ncommands: []", "an image's own command"),
        ("commands: [{a: b}]", "holds ': ' in quotes"),
        ("shell: zsh", "an absolute path"),
        ("entrypoint: 'a \"b'", "cannot be split"),
        ("retry: {on_events: [failure]}", "no-capacity, interruption and error"),
        ("retry: 3", "`retry` must have keys"),
        ("stop_duration: soon", "a time such as"),
        ("utilization_policy: {min_gpu_utilization: 10}", "a `time_window`"),
        (f"nodes: 2{GROUPS}", "`nodes` cannot be beside `groups`"),
        ("groups: []", "`groups` must be a list"),
        ("groups: [{commands: [a], env: [A=1]}]", "`groups[0].env`"),
        ("groups: [{commands: ['a ${{ groups[0].nodes[1].IP_ADDRESS }}']}]", "no groups[0].nodes[1]"),
        ("commands: ['a ${{ run.name }}']", "only dstack can fill in ${{ run.name }}"),
    ],
)
def test_refusals_say_what_to_do(task, text, message):
    with pytest.raises(MusterError, match=re.escape(message)):
        task(text)


def test_a_node_runs_the_commands_of_its_rank_s_group(task):
    assert [output(task(GROUPS), rank) for rank in range(3)] == ["head\n", *["worker\nagain\n"] * 2]
    with pytest.raises(MusterError, match="3 nodes in all"):
        task(GROUPS, launch_nodes=2)


def test_torchrun_needs_nnodes_only_in_a_group_of_several_nodes(task):
    job = task("groups: [{commands: [torchrun a.py]}, {nodes: 2, commands: [torchrun b.py]}]")
    alone, together = job.shell_lines(3)
    check_command(*alone, under_slurm=False)
    with pytest.raises(MusterError, match="no --nnodes"):
        check_command(*together, under_slurm=False)


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("echo '${{run.args}}'", "-v"),
        ("echo '$${{ run.args }}' ${{ run.args }}", "${{ run.args }} -v"),
        ("echo '$$A $B $$C' ${{ run.args }}", "$A $B $$C -v"),
    ],
)
def test_placeholders_and_their_escape(task, command, printed):
    assert output(task(yaml.safe_dump({"commands": [command]}), launch_args="-v")) == f"{printed}\n"


def test_an_entrypoint_takes_the_commands_as_arguments_and_another_shell_runs_them(task):
    assert output(task("entrypoint: printf '<%s>'\ncommands: [a b, $HOME]")) == "<a b><$HOME>"
    assert output(task("shell: /bin/dash\ncommands: [echo $0]")) == "/bin/dash\n"


@pytest.mark.parametrize("folder", ["~/a b", "{}/a b", "~"])
def test_the_working_folder_is_made(task, tmp_path, folder):
    job = task(f"working_dir: '{folder.format(tmp_path)}'\ncommands: [pwd, echo $DSTACK_WORKING_DIR]")
    expected = tmp_path if folder == "~" else tmp_path / "a b"
    assert output(job, env={"HOME": str(tmp_path)}) == f"{expected}\n" * 2


@pytest.mark.parametrize(
    "command", ["tar -C /opt/hpcx -xf a.tar", "cd a && sudo tar xzf a -C/opt/hpcx", "rm -rf '/opt/hpcx'"]
)
def test_a_task_without_an_image_may_overwrite_only_the_system_folders_that_it_mounts(task, command):
    text = yaml.safe_dump({"commands": [command]})
    with pytest.raises(MusterError, match="add /opt/hpcx:/opt/hpcx to `volumes`"):
        task(text)
    assert command in task(f"{text}volumes: [/opt:/opt]").command
    assert command in task(f"{text}image: x").command


@pytest.mark.parametrize("command", ["tar -cf a.tar -C /opt/hpcx .", "# rm -r /opt\nls /opt", "rm -r /optimizer"])
def test_reading_a_system_folder_is_allowed(task, command):
    assert command in task(yaml.safe_dump({"commands": [command]})).command


@pytest.mark.parametrize(
    ("gpu", "variables", "expected"),
    [
        ("2", {}, [0, 1]),
        ("'H100:1..2'", {}, [0, 1]),
        ("{count: {min: 0, max: 0}}", {}, []),
        ("'1..8'", {}, None),
        ("H100", {}, None),
        ("2", {"launch_gpus": [5]}, [5]),
        ("16", {"launch_gpus": "all"}, None),
    ],
)
def test_a_node_gets_at_most_the_gpus_that_the_task_asks_for(task, gpu, variables, expected):
    job = task(f"resources: {{gpu: {gpu}}}", **variables)
    assert fitted(job, 8).jobs[0].gpus == expected
    partition = {"name": "gpu", "default": True, "machines": [{"gpus": 8}]}
    assert fitted(job, 0, slurm={"partitions": [partition]}).jobs[0].gpus == expected


def test_groups_take_the_nodes_by_rank_and_too_few_gpus_are_refused(task):
    jobs = fitted(task(GROUPS), 0, 8, 4).jobs
    assert [(job.gpus, job.task.cpu_nodes) for job in jobs] == [(None, 1), ([0, 1, 2, 3], 1), (None, 1)]
    with pytest.raises(MusterError, match=r"group workers of launch_task asks for 4 GPUs .* n2 has 0\. .*node_rank"):
        fitted(task(GROUPS), 8, 8, 0)
    hosts = {"a": probed(task(GROUPS), 8), "b": probed(task(GROUPS), 8), "c": probed(task(GROUPS), 0, node_rank=0)}
    assert fit_to_task(hosts)[0]["a"].job.gpus == [0, 1, 2, 3]
    assert "the nodes have none" in fitted(task(GROUPS), 0, 0, 0).warnings


def test_the_banner_and_the_record_have_the_commands_as_written(task):
    text = "commands:\n  - cd code\n  - |\n    train \\\n      ${{ run.args }}\n"
    assert command_line(describe_job(task(text, launch_args=["a b"]), 1, False)).splitlines() == [
        "from task.yml, with the arguments 'a b'",
        "  cd code",
        "  train \\",
        "    ${{ run.args }}",
    ]
    grouped = "# group head, 1 node\necho head\n# group workers, 2 nodes\necho worker\necho again"
    assert describe_job(task(GROUPS), 3, False)["command"] == grouped


@pytest.mark.parametrize(
    ("uses", "expected"),
    [
        ([[90, 9, 0], [90, 0, 0], [90, 9, 0]], 1),
        ([[90, 9, 0], [90, 10, 0], [90, 9, 0]], None),
        ([[90, 9, 0], [90, None, 0], [90, 9, 0]], None),
        ([[0, 90, 0], [90, 0, 0], [0, 90, 0]], None),
    ],
)
def test_one_of_the_job_s_gpus_must_be_below_the_limit_for_the_whole_window(uses, expected):
    timer = IdleTimer(percent=10, seconds=300, gpus=[0, 1])
    found = [timer.expired({"gpus": [0, 1, 2], "use": use}, 150 * step) for step, use in enumerate(uses)]
    assert found == [None, None, expected]


def test_a_utilization_policy_needs_the_watch(task):
    with pytest.raises(MusterError, match="need launch_watch"):
        task("utilization_policy: {min_gpu_utilization: 10, time_window: 1h}", launch_watch=False)


@pytest.mark.parametrize("secret", ["hf_token", "hub"])
def test_a_secret_is_given_by_its_own_name_or_by_the_variables(task, monkeypatch, secret):
    for name in (secret, "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    job = task(f"env: ['HF_TOKEN=${{{{ secrets.{secret} }}}}']")
    with pytest.raises(MusterError, match=f"Export {secret} or HF_TOKEN here"):
        read_secrets(job, {}.get)
    assert read_secrets(job, {secret: "first-token"}.get) == {"HF_TOKEN": "first-token"}
    monkeypatch.setenv("HF_TOKEN", "second-token")
    assert read_secrets(job, {}.get) == {"HF_TOKEN": "second-token"}
    assert read_secrets(job, {secret: "first-token"}.get) == {"HF_TOKEN": "first-token"}
