"""What is on the screen under the callback muster.cluster.brief."""

import json
import re
import shlex

import yaml
from support import ROOT, eventually
from support.stage import PLAIN, Stage

BRIEF = {"ANSIBLE_STDOUT_CALLBACK": "muster.cluster.brief"}
HEADINGS = re.compile(r"^(PLAY|TASK|ok:|changed:|skipping:|fatal:|NO MORE)|FAILED!|Origin:|\[ERROR\]", re.MULTILINE)


def script(lab, text):
    (lab.dir / "train.py").write_text(text)
    return PLAIN | {"launch_script": "train.py"}


def test_a_job_of_three_lines_gives_at_most_ten_with_the_checkouts_settings(lab):
    job = script(lab, "print('one'); print('two'); print('three')") | {"launch_args": ["--lr", "a b", "{x}"]}
    result = lab.playbook("train", job, env={"ANSIBLE_CONFIG": ROOT / "ansible.cfg"})
    lines = result.stdout.splitlines()
    assert result.returncode == 0 and len(lines) <= 10, result.stdout
    assert "Command: python train.py --lr 'a b' '{x}'" in lines
    assert "one\ntwo\nthree\n" in result.stdout
    assert not HEADINGS.search(result.stdout)


def test_a_failure_is_stated_once(lab):
    job = script(lab, "import os, time\nif os.environ['RANK'] == '1':\n    import flash_attn\ntime.sleep(60)")
    result = lab.playbook("train", job, env=BRIEF)
    assert result.returncode == 2
    assert result.stdout.count("No module named 'flash_attn'") == result.stdout.count("missing_module") == 1
    assert "At:          train.py:3 in <module>" in result.stdout and "-e logs_nodes=node-1\n" in result.stdout
    assert not HEADINGS.search(result.stdout), result.stdout
    last = lab.playbook("logs", {"logs_follow": True}, env=BRIEF).stdout.splitlines()[-1]
    assert last.endswith(" failed: missing_module on node-1, rank 1.")


def test_a_refusal_is_its_message_alone(lab):
    result = lab.playbook("train", script(lab, "") | {"launch_nodes": 3}, env=BRIEF)
    assert (result.returncode, result.stdout) == (2, "The job asks for 3 nodes, spares included, and the play has 2.\n")


def test_a_warning_is_shown_although_its_task_then_fails(lab):
    result = lab.playbook("train", PLAIN | {"launch_notify_url": "", "launch_script": "absent.py"}, env=BRIEF)
    assert (result.returncode, "launch_notify_url is empty" in result.stdout) == (2, True), result.stdout


def test_a_stop_is_no_error_on_the_screen(lab):
    stage = Stage(lab)
    controller = lab.start_playbook("train", stage.variables, env=BRIEF)
    stage.started(2, attempt=1)
    stop = lab.playbook("stop", env=BRIEF)
    controller.wait(timeout=120)
    for screen in (stop.stdout, controller.log.read_text()):
        assert f"{stage.name} stopped after" in screen
        assert not HEADINGS.search(screen) and not re.search("fail|error", screen, re.IGNORECASE), screen
    status = lab.playbook("status", {"launch_name": stage.name, "status_json": True}, env=BRIEF)
    assert json.loads(status.stdout) == stage.record
    assert json.loads(lab.playbook("status", {"status_json": True}, env=BRIEF).stdout)[-1] == stage.record


def test_a_reader_that_goes_away_ends_the_play_and_leaves_the_job(lab):
    stage = Stage(lab)
    train = shlex.join(map(str, lab._playbook_command("train", stage.variables, (), None)))
    pipeline = lab.popen(["bash", "-c", f"{train} | grep -q 'rank 0 is up'"], BRIEF)
    stage.started(2, attempt=1)
    eventually(lambda: stage.do(0, "print('more'); time.sleep(0.5)") or pipeline.poll() is not None, "the play to end")
    assert stage.status()["state"] == "running"
    assert stage.play("stop").returncode == 0


def test_other_tasks_print_as_usual(lab):
    tasks = [
        {"name": "Mine", "ansible.builtin.debug": {"msg": "before"}},
        {"ansible.builtin.import_role": {"name": "muster.cluster.launch"}},
        {"name": "Mine too", "ansible.builtin.fail": {"msg": "after"}},
    ]
    site = [{"name": "Site", "hosts": "cluster", "gather_facts": False, "tasks": tasks}]
    (lab.dir / "site.yml").write_text(yaml.safe_dump(site))
    screen = lab.playbook(lab.dir / "site.yml", script(lab, "print('trained')"), env=BRIEF).stdout
    assert re.findall(r"^(?:PLAY|TASK) [^*]*[^* ]", screen, re.MULTILINE) == [
        *("PLAY [Site]", "TASK [Mine]", "TASK [Mine too]", "PLAY RECAP")
    ]
    assert "trained" in screen and screen.count("FAILED!") == 2


def test_verbose_output_has_the_tasks(lab):
    assert "TASK [muster.cluster.status" in lab.playbook("status", args=["-v"], env=BRIEF).stdout
