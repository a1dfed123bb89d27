"""nanoGPT's arguments, and its tree as a node builds it from a stand-in repository."""

import ast
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.module_utils.workloads.nanogpt import ensure_tree
from ansible_collections.muster.cluster.plugins.plugin_utils.workloads import nanogpt
from ansible_collections.muster.cluster.plugins.plugin_utils.workloads.setup_plan import chosen_workload, setup_steps
from hypothesis import given
from hypothesis import strategies as st
from support import shared
from support.packages import Site
from support.workloads import OPTIONS, TEXT, commit, git, settings, stand_in_nanogpt

TRAIN_BIN = "data/shakespeare_char/train.bin"


def values(world_size=16, on_gpus=True, **variables):
    words = chosen_workload(settings(**variables)).args(world_size, on_gpus)
    return dict(word.removeprefix("--").split("=") for word in words[1:])


def test_the_defaults_on_gpus_are_the_guides():
    assert values() == {
        "gradient_accumulation_steps": "16",
        "max_iters": "500",
        "lr_decay_iters": "500",
        "warmup_iters": "50",
        "eval_interval": "100",
        "eval_iters": "20",
        "compile": "False",
        "always_save_checkpoint": "True",
    }


def test_the_defaults_are_pinned():
    tree = setup_steps(settings())[1].args
    assert (tree["code"]["place"], len(tree["code"]["pin"])) == ("https://github.com/karpathy/nanoGPT", 40)
    assert tree["text"]["pin"] == hashlib.sha256(shared("data/tinyshakespeare.txt").read_bytes()).hexdigest()


@given(st.integers(1, 600), st.integers(1, 100), st.integers(1, 3000), st.booleans())
def test_any_run_divides_its_work_and_saves(world_size, accumulation, steps, on_gpus):
    asked = {"gradient_accumulation_steps": accumulation, "max_iters": steps}
    got = values(world_size, on_gpus, nanogpt_args=asked)
    assert int(got["gradient_accumulation_steps"]) % world_size == 0
    assert 0 <= int(got["gradient_accumulation_steps"]) - accumulation < world_size
    assert int(got["eval_interval"]) <= steps
    assert int(got["warmup_iters"]) < int(got["lr_decay_iters"])


def test_values_get_nanogpts_types_also_from_a_string():
    got = values(nanogpt_args="max_iters=1e3 dropout=0 compile=true out_dir=2026 learning_rate=3e-4")
    wanted = {"max_iters": "1000", "dropout": "0.0", "compile": "True", "out_dir": "'2026'", "learning_rate": "0.0003"}
    assert got.items() >= wanted.items()


@given(st.text() | st.sampled_from(["None", "a=b", "1", "{[]}", "a b"]))
def test_any_text_arrives_unchanged(text):
    words = chosen_workload(settings(nanogpt_args={"wandb_run_name": text})).args(1, True)
    scope = {"wandb_run_name": ""}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train.py", *(word for word in words if word.startswith("--wandb"))])
        exec(OPTIONS, scope)
    assert scope["wandb_run_name"] == text


def test_defaults_adapt_to_launch_args():
    workload = chosen_workload(settings(launch_args="--max_iters=30 --out_dir=elsewhere"))
    assert "--eval_interval=30" in workload.args(2, False)
    assert workload.checkpoint_dir == "elsewhere"


def test_a_fork_may_have_settings_of_its_own():
    got = values(nanogpt_repo="https://example.invalid/fork", nanogpt_args="rope=true theta=1e4 kind=wide")
    assert (got["rope"], ast.literal_eval(got["theta"]), got["kind"]) == ("True", 10000.0, "wide")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"nanogpt_args": {"max_iter": 5}}, "Did you mean max_iters"),
        ({"nanogpt_args": {"max_iters": 1.5}}, "max_iters is 1.5. It must be a whole number"),
        ({"nanogpt_args": {"eval_interval": 0}}, "1 or more"),
        ({"nanogpt_args": {"compile": "maybe"}}, "true or false"),
        ({"nanogpt_args": {"warmup_iters": 9, "lr_decay_iters": 9}}, "divides by zero"),
        ({"nanogpt_args": {"n_head": 5}}, "multiple of n_head"),
        ({"launch_args": ["--compile=false"]}, "Write --compile=False"),
        ({"launch_args": "--gradient_accumulation_steps=5"}, "multiple of the 16 workers"),
        ({"nanogpt_src": "a", "nanogpt_ref": "b"}, "nanogpt_src"),
        ({"nanogpt_data": "absent.txt"}, "nanogpt_data: absent.txt is not on the controller"),
        ({"nanogpt_data_sha256": "abc"}, "64 digits"),
        ({"nanogpt_args": {"out_dir": "/data"}}, "inside the working folder"),
        ({"nanogpt_args": {"out_dir": "a"}, "launch_checkpoint_dir": "b"}, "differs from nanoGPT's out_dir"),
        ({"launch_args": '["--gradient_accumulation_steps=3"]'}, "a multiple of the 16 workers"),
    ],
)
def test_what_nanogpt_would_fail_on_is_refused(variables, message):
    with pytest.raises(MusterError, match=message):
        values(**variables)


@pytest.fixture
def stand_in(tmp_path):
    return stand_in_nanogpt(tmp_path)


@pytest.fixture
def build(tmp_path, stand_in):
    def tree(**variables):
        step = setup_steps(settings(**stand_in | variables))[1]
        args = (step.args[name] for name in ("code", "text", "dataset", "logins"))
        return Path(ensure_tree(tmp_path / "home" / step.folder, Path(sys.executable), *args)["path"])

    return tree


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_ref_is_a_commit_a_tag_or_a_branch_that_moves(tmp_path, build, scheme):
    repository = tmp_path / "repo"
    first = commit(repository, {"version": "1"})
    git(repository, "tag", "-am", "First", "v1")

    def version(ref):
        return (build(nanogpt_repo=f"{scheme}{repository}", nanogpt_ref=ref) / "version").read_text()

    assert version("main") == "1"
    commit(repository, {"version": "2"})
    assert [version(ref) for ref in ("main", None, first, first[:8], "v1")] == ["2", "2", "1", "1", "1"]
    with pytest.raises(MusterError, match="nanogpt_ref"):
        version("absent")


def test_a_private_repositorys_login_is_not_kept(tmp_path, build):
    git(tmp_path / "repo", "update-server-info")
    with Site(tmp_path, "me:hush-hush") as site:
        tree = build(nanogpt_repo=f"{site.url_with_login}/repo/.git")
    assert (tree / TRAIN_BIN).read_text() == TEXT
    assert not any(b"hush" in path.read_bytes() for path in tree.rglob("*") if path.is_file())


def test_a_folder_is_sent_without_its_ignored_files(tmp_path, build):
    source = {"nanogpt_repo": None, "nanogpt_src": str(tmp_path / "repo")}
    before = build(**source)
    (tmp_path / "repo/big.pt").write_text("ignored")
    (tmp_path / "repo/train.py").touch()
    assert build(**source) == before
    (tmp_path / "repo/new.py").write_text("not committed")
    assert {path.name for path in build(**source).iterdir()} - {path.name for path in before.iterdir()} == {"new.py"}


def test_a_text_as_windows_saves_it_gives_the_same_data(tmp_path, build):
    (tmp_path / "windows.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    for place in (str(tmp_path / "windows.txt"), (tmp_path / "windows.txt").as_uri()):
        assert (build(nanogpt_data=place) / TRAIN_BIN).read_text() == TEXT


def test_a_download_is_checked_and_a_failed_one_leaves_nothing(tmp_path, build, monkeypatch):
    right = hashlib.sha256(TEXT.encode()).hexdigest()
    with Site(tmp_path, "me:hush-hush") as server:
        url = server.url_with_login + "/"
        with pytest.raises(MusterError, match="404") as raised:
            build(nanogpt_data=url + "absent.txt")
        assert "hush" not in str(raised.value)
        monkeypatch.setattr(nanogpt, "TEXT", url + "text.txt")
        with pytest.raises(MusterError, match=f"SHA-256 {right}, not 86c4e6aa"):
            build(nanogpt_data=url + "text.txt")
        assert not list(tmp_path.glob("home/trees/nanogpt-*"))
        assert (build(nanogpt_data=url + "text.txt", nanogpt_data_sha256=right.upper()) / TRAIN_BIN).exists()


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "empty"), (TEXT.encode("latin-1"), "not UTF-8"), (b"short", "block_size")]
)
def test_an_unusable_text_is_refused_on_the_controller(tmp_path, content, message):
    (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(MusterError, match=message):
        values(nanogpt_data=str(tmp_path / "bad.txt"))


def test_a_failing_prepare_script_gives_its_reason(tmp_path, build):
    commit(tmp_path / "repo", {"data/shakespeare_char/prepare.py": "import pandas_too"})
    with pytest.raises(MusterError, match=r"prepare.py failed(.|\n)*pandas_too"):
        build()


def test_it_trains_distributed_without_gpus_and_samples(stand_in, build, torch_env):
    workload = chosen_workload(settings(**stand_in, nanogpt_args={"max_iters": "7"}))
    work = shutil.copytree(workload.source, build(), dirs_exist_ok=True)

    def run(*words):
        done = subprocess.run([torch_env / "bin/python", *words], cwd=work, capture_output=True, text=True)
        return done.stdout if done.returncode == 0 else f"failed: {done.stderr}"

    assert "no checkpoint" in run(*workload.sample_args(False, None, 3))
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert "saved 7 on cpu" in run(*torchrun, workload.script, *workload.args(2, False))
    assert run(*workload.sample_args(False, "-a=1 '$(b)'", 3)) == "-a=1 '$(b)'xxx\n"
    assert "never saw the character 'é'" in run(*workload.sample_args(False, "é", 3))
