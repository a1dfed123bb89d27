"""Real frameworks, with no Muster code in their scripts, killed at seeded moments on two hosts that share no folder.

Run with -s to see each kill, and whether it left a torn save.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import yaml
from support import ROOT, cache, framework_saves
from support.kills import KilledRun, Moment
from support.stage import JOBS, Stage

SAVE_EVERY = 10
STEP_SECONDS = 0.15

FEW_KILLS = [Moment.IN_SAVE, Moment.AFTER_SAVE]
MANY_KILLS = [Moment.IN_SAVE] * 6 + [Moment.AFTER_SAVE] * 4 + [Moment.TRAINING] * 8 + [Moment.STARTING] * 2


@dataclass(frozen=True)
class Framework:
    script: str
    read_saves: Callable
    example: str  # the example whose packages it needs
    resume_args: tuple[str, ...] = ()
    async_save: bool = False


FRAMEWORKS = {
    "trainer": Framework("train_trainer.py", framework_saves.trainer, example="trainer", resume_args=("--resume",)),
    "dcp": Framework("train_dcp.py", framework_saves.dcp, example="fsdp"),
    "dcp_async": Framework("train_dcp.py", framework_saves.dcp, example="fsdp", async_save=True),
    "lightning": Framework(
        "train_lightning.py", framework_saves.lightning, example="lightning", resume_args=("--ckpt-path={checkpoint}",)
    ),
    "deepspeed": Framework("train_deepspeed.py", framework_saves.deepspeed, example="deepspeed"),
    "single_file": Framework(
        "train_single_file.py", framework_saves.single_file, example="ddp", resume_args=("--resume",)
    ),
}


def new_stage(lab, framework, steps, step_seconds):
    packages = yaml.safe_load((ROOT / "examples" / framework.example / "job.yml").read_text())["venv_packages"]
    args = [f"--steps={steps}", f"--save-every={SAVE_EVERY}", f"--step-seconds={step_seconds}"]
    return Stage(
        lab,
        launch_src=JOBS / "frameworks",
        launch_script=framework.script,
        launch_args=[*args, "--async-save"] if framework.async_save else args,
        launch_resume_args=framework.resume_args,
        launch_checkpoint_dir="out",
        launch_venv=cache.torch_env_with(*packages),
        launch_env={"OMP_NUM_THREADS": "1"},
    )


def final_weights(stage):
    """The checksum that each worker printed."""
    return [re.search(r"final weights (\w+)", stage.log(host.name))[1] for host in stage.lab.hosts]


def check_restart(run, framework, kill, attempt):
    """Check where the attempt that followed a kill began."""
    outputs = [run.output(attempt, rank) for rank in range(len(run.stage.lab.hosts))]
    starts = {int(step) for output in outputs for step in re.findall(r"starting after (\d+) steps", output)}
    print(f"{kill}, then started after {starts or 'nothing'}")
    if not starts:  # it was killed before it had loaded; the next attempt is held to the same save
        return
    assert len(starts) == 1, f"the ranks of attempt {attempt} loaded different saves\n{run.describe()}"
    (start,) = starts
    assert start >= kill.saved_step, f"attempt {attempt} began at {start}, before a complete save\n{run.describe()}"
    # A kill inside a save costs the whole interval before it. With async_save the job also trains on while the save is
    # written, at most until the next one is due.
    intervals = 2 if framework.async_save and kill.torn else 1
    assert kill.last_step - start <= intervals * SAVE_EVERY, run.describe()


@pytest.mark.parametrize(
    ("name", "moments"),
    [
        pytest.param("dcp_async", FEW_KILLS, id="dcp_async-2_kills", marks=pytest.mark.slow),
        *(pytest.param(name, MANY_KILLS, id=f"{name}-20_kills", marks=pytest.mark.slow) for name in FRAMEWORKS),
    ],
)
@pytest.mark.timeout(1800)
def test_a_killed_job_resumes_from_its_newest_save_and_ends_with_the_same_weights(make_lab, name, moments):
    lab, framework = make_lab(), FRAMEWORKS[name]
    steps = KilledRun.steps_needed(moments, SAVE_EVERY)
    never_killed = new_stage(lab, framework, steps, step_seconds=0)
    result = never_killed.train()
    assert result.returncode == 0, result.stdout

    stage = new_stage(lab, framework, steps, STEP_SECONDS)
    run = KilledRun(stage, framework.read_saves, SAVE_EVERY, STEP_SECONDS, seed=name)
    record = run.run(moments)

    assert (record["state"], record["attempts"]) == ("succeeded", len(moments) + 1), run.describe()
    for attempt, kill in enumerate(run.kills, start=2):
        check_restart(run, framework, kill, attempt)
    print(f"{name}: {sum(kill.torn for kill in run.kills)} of {len(moments)} kills left a torn save")
    assert final_weights(stage) == final_weights(never_killed), run.describe()
    assert record["newest_save"]["whole"]
    assert re.search(rf"\D{steps}(\.ckpt)?$|^ckpt\.pt$", record["newest_save"]["name"])
