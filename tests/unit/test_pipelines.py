"""Shell lines with pipelines, run by bash with and without Muster's checks."""

import subprocess
import sys

import jinja2
import pytest
from ansible_collections.muster.cluster.plugins.plugin_utils.launch.pipelines import add_checks
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

PROGRAMS = {
    "good": "#!/bin/sh\necho loss 1",
    "crash": "#!/bin/sh\necho loss 1; exit 3",
    "killed": "#!/bin/sh\necho loss 1; sleep 0.3; kill -9 $$",
    "chatty": f"#!{sys.executable} -u\nwhile True: print('loss 1')",
    "buffered": f"#!{sys.executable} -E\nimport time; print('loss 1', flush=True); time.sleep(0.5); print('more')",
}


@pytest.fixture
def run(tmp_path):
    for name, text in PROGRAMS.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    template = (ROOT / "roles/launch/templates/pipelines.sh.j2").read_text()
    (tmp_path / "pipelines.sh").write_text(jinja2.Template(template).render())

    def run(line):
        argv = ["bash", "-c", f"source {tmp_path}/pipelines.sh; {line}", "launch_command", "a b"]
        env = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
        done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True, input="")
        assert not list(tmp_path.glob("pipe-*"))
        return done.returncode, done.stdout

    return run


@pytest.mark.parametrize(
    "line",
    [
        "crash | tee log",
        "crash 2>&1|tee log",
        'A=1 timeout 9 ./crash "$@" |& tee -a log >/dev/null # train',
        "crash \\\n  --lr 1 |\n  # keep it\n  tee log\n",
        "crash | grep loss | tee log",
        "crash | head -100",
        "crash | while read -r line; do echo $line; done",
        "good | crash | cat",
        "time crash | tee log",
        "(cd . && crash) | tee log",
        "{ echo start; crash; } 2>&1 | tee log",
        "{ crash | cat; echo done; } | tee log",
        "(crash | tee log)",
        "crash | tee log || exit",
        "crash | tee log; code=$?; echo done; exit $code",
        "crash | tee log; echo done",
        'crash | tee log\necho "exit code $?"\ncp log copy\n',
        "set -u; good | tee log; crash | tee log; date >/dev/null",
        "for seed in 1 2; do crash | tee log; done; echo done",
        "if [[ -d . && ( 1 < 2 ) ]]; then crash | tee log; else good; fi",
        "case $1 in\n  x|y) good;;\n  (*) crash | tee log;;\nesac",
        "train() { crash | tee log; }\ntrain",
        "sh <<'END' | tee log\necho a | cat; exit 3\nEND\necho done",
        "args=(a 'b)' # it's\n c); x=$(echo \")\" | cat); ((1 | 2)); crash ${#args[@]} $((1|2)) <(good) | cat",
        "# no pipefail here\ncrash | tee log",
    ],
)
def test_a_program_s_failure_is_the_line_s(run, line):
    code, output = run(line)
    assert (code, run(add_checks(line))) == (0, (3, output.replace("exit code 0", "exit code 3")))


@pytest.mark.parametrize(
    "line",
    [
        "crash | tee log && echo next",
        "set -euo errtrace\ncrash | tee log\necho next",
        "{\ncrash | tee log\n} &&\n{\necho next\n}",
    ],
)
def test_what_depends_on_a_failed_pipeline_does_not_run(run, line):
    assert run(add_checks(line)) == (3, "loss 1\n")


def test_a_kill_counts_even_after_the_pipe_was_closed(run):
    assert run(add_checks("killed | head -1"))[0] == 137


@pytest.mark.parametrize(
    "line",
    [
        "good | tee log",
        "yes | head -1",
        "chatty | head -1",
        "buffered | head -1",
        "set -e; chatty | tee log | head -1; echo next",
        "chatty | sed 1q",
        "chatty | grep -m1 loss | cat",
        "chatty | { read -r line; exit 0; }",
        "chatty | good",
        "if crash | grep -q loss; then echo yes; fi",
        "if crash | grep loss; then echo yes; fi",
        "crash | grep -q loss && echo yes",
        "! crash | grep nothing",
        "until crash | cat; do exit 9; done",
        "set -e; x=$(crash | grep nothing | wc -l); echo $x `crash | cat`",
        "crash | tee log || true",
        "crash | tee log || true; echo done",
        "crash | tee log; true",
        "crash | tee log; echo done; exit 0",
        "crash | tee log; if [ $? = 9 ]; then exit 9; fi",
        "crash | tee log; good",
        "for try in good crash; do $try | tee log && break; done; echo done",
        "set -e; grep missing nowhere | wc -l; ls *.pt | sort; diff good crash | cat; nvidia-smi | tee gpus",
        "good | grep nothing",
        "good | grep nothing; echo done",
        "set -e; good | grep nothing; echo done",
        "crash | cat >log & wait $!",
        "crash | tee log; exit ${PIPESTATUS[1]}",
        "set +o pipefail; crash | tee log",
        "set -o pipefail; chatty | head -1",
        "echo 'crash | cat' \"crash | cat\" crash \\| cat $'\\' | cat'; cat <<-END\n\tcrash | cat\n\tEND",
        "good | cat\necho $LINENO",
        "good | tee 'log",
        "good | | cat",
    ],
)
def test_other_lines_do_what_they_do_in_bash(run, line):
    assert run(add_checks(line)) == run(line)


PIECES = ["a", "b | c", "a | head", "(a)|b", "{ a; }", "|", "&&", "||", ";", "&", "\n", "(", ")", "{", "}", "!", "# '"]
PIECES += ["if a; then", "fi", "for x in 1; do", "done", "echo", ">f", "<<E", "\nE\n", "'", '"', "$(", "f()", "\\"]


@settings(deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=6), st.lists(st.sampled_from(PIECES), max_size=6))
def test_checks_never_break_the_syntax_of_a_line(before, after):
    def is_valid(text):
        return subprocess.run(["bash", "-nc", text], capture_output=True).returncode == 0

    line = " ".join([*before, "a | b", *after])
    assert add_checks(line) == line or is_valid(add_checks(line)) or not is_valid(line)
