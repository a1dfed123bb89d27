"""train_and_teardown.yml and `muster run --down`, with lab hosts behind the stand-in for SF Compute."""

import json
import os
import signal

import pytest
from support import eventually, sfcompute
from support.command import PLAIN, muster, start_muster
from support.inventories import write_inventory

# Saves twice, writes a final model, and then does what its argument says.
SCRIPT = """
import os, pathlib, sys, time
import muster
if os.environ["RANK"] == "0" and "unsaved" not in sys.argv:
    for step in (1, 2):
        folder = pathlib.Path(f"out/checkpoint-{step}")
        folder.mkdir(parents=True)
        (folder / "model.bin").write_bytes(bytes([step]) * 5000)
        muster.checkpoint_saved(folder)
    pathlib.Path("out/final.bin").write_bytes(bytes(2000))
    pathlib.Path("result.txt").write_text("42")
print("trained")
while "wait" in sys.argv and not os.path.exists(sys.argv[-1]):
    time.sleep(0.1)
sys.exit("fail" in sys.argv and os.environ["RANK"] == "0")
"""
SAVING = ("-e", "launch_checkpoint_dir=out")


class Rental:
    def __init__(self, lab, api, folder):
        self.lab, self.api, self.folder = lab, api, folder
        api.add_partition()
        for number, host in enumerate(lab.hosts):
            api.add_instance(f"training-{number}", host.address, host_key=host.host_key)
        (folder / "train.py").write_text(SCRIPT)
        ssh_args = f"-i {lab.identity}"
        self.inventory = write_inventory(
            lab.dir, source="sfcompute", partition="training", user="root", ssh_args=ssh_args, probe=False
        )
        self.files = folder / "runs/job/files"

    def run(self, *words, name="job", start=muster):
        words = ("run", "train.py", "-i", self.inventory, *PLAIN, "--name", name, *words)
        return start(self.lab, *words, env=self.api.env, cwd=self.folder)

    def start_waiting(self):
        run = self.run("--down", "-y", *SAVING, "--", "wait", self.folder / "go", start=start_muster)
        eventually(lambda: "trained" in run.log.read_text() or run.poll() is not None, "the job")
        return run

    @property
    def fetched(self):
        return sorted(str(path.relative_to(self.files)) for path in self.files.rglob("*") if path.is_file())

    @property
    def is_up(self):
        return [item["state"] for item in self.api.instances] == ["running"] * 2


@pytest.fixture
def rental(make_lab, tmp_path):
    lab = make_lab(2)
    with lab.controller_network():
        api = sfcompute.SfComputeApi()
    with api:
        yield Rental(lab, api, tmp_path)


def test_it_asks_first_then_fetches_the_newest_save_and_tears_down(rental):
    unasked = rental.run("--down", *SAVING)
    assert (unasked.returncode, rental.is_up) == (3, True), unasked.stdout
    assert "Terminate training-0 and training-1" in unasked.stdout
    assert not (rental.lab.hosts[0].home / ".muster").exists()

    result = rental.run("--down", "--yes", *SAVING, "-e", "fetch_paths=result.txt")
    assert result.returncode == 0, result.stdout
    assert rental.fetched == ["out/checkpoint-2/model.bin", "out/final.bin", "result.txt"]
    assert result.stdout.index("verified by its SHA-256") < result.stdout.index("[1/")
    assert (rental.api.instances, rental.api.partitions) == ([], [])


def test_the_nodes_stay_if_the_fetch_fails(rental):
    (rental.files / "out/final.bin/in-the-way").mkdir(parents=True)
    result = rental.run("--down", "--yes", *SAVING)
    assert (result.returncode, rental.is_up) == (6, True), result.stdout
    assert "runs/job/files could not be written" in result.stdout
    assert "WARNING" not in result.stdout
    assert result.stdout.splitlines()[-1].startswith("The nodes are still up, and cost money. To remove them: muster")


@pytest.mark.slow
def test_the_playbook_refuses_to_detach_and_ends_a_failed_job_without_a_checkpoint_folder(rental):
    def play(*args, **more):
        job = {"launch_script": "train.py", "launch_args": ["fail"], "launch_name": "job", "teardown_confirm": True}
        arguments = ("train_and_teardown", job | more, (*PLAIN, *args), rental.inventory, rental.api.env)
        return rental.lab.playbook(*arguments, cwd=rental.folder)

    assert "credentials stay off the nodes" in play(launch_detach=True).stdout
    assert "Leave out --limit" in play("--limit", "training-0").stdout
    assert play("--check").returncode == 0
    assert "since the job did not start" in play(launch_nodes=3).stdout
    assert rental.is_up

    result = play()
    assert (result.returncode != 0, rental.api.instances) == (True, []), result.stdout
    assert json.loads((rental.folder / "runs/job/run.json").read_text())["state"] == "failed"
    assert {"result.txt", "out/checkpoint-1/model.bin"} <= set(rental.fetched)


@pytest.mark.slow
def test_a_node_that_cannot_be_terminated_and_an_automatic_buyer_are_named(rental):
    pool = rental.api.add_pool()
    pool["_preview_procurements"] = [{"id": "proc_1", "name": "auto"}]
    rental.api.fail(f"{rental.api.instances[0]['id']}/terminate", sfcompute.error(400, "Stuck"))
    result = rental.run("--down", "--yes", *SAVING)
    output = " ".join(result.stdout.split())
    assert (result.returncode, [item["name"] for item in rental.api.instances]) == (6, ["training-0"]), result.stdout
    assert "Still using paid time: training-0 (running)." in output
    assert "After the teardown: Buying goes on for the pool training, by the procurement auto" in output


@pytest.mark.slow
def test_the_nodes_stay_for_a_job_that_saved_nothing(rental):
    result = rental.run("--down", "--yes", *SAVING, "--", "unsaved")
    assert (result.returncode, rental.is_up) == (6, True), result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("words", "reason"), [(("-d", "--", "wait", "never"), "is running"), ((), "never fetched")])
def test_the_nodes_stay_for_a_run_that_began_after_the_question(rental, words, reason):
    run = rental.start_waiting()
    assert rental.run(*SAVING, *words, name="other").returncode == 0
    (rental.folder / "go").touch()
    assert (run.wait(timeout=180), rental.is_up) == (6, True), run.log.read_text()
    assert reason in run.log.read_text().partition("was not removed, since other")[2]


@pytest.mark.slow
def test_the_nodes_stay_if_one_cannot_be_asked_for_its_files(rental):
    run = rental.start_waiting()
    rental.lab.hosts[1].stop_sshd()
    (rental.folder / "go").touch()
    assert (run.wait(timeout=180), rental.is_up) == (6, True), run.log.read_text()
    assert "training-1 could not be asked, and may hold newer files" in run.log.read_text()


@pytest.mark.slow
def test_ctrl_c_says_that_the_nodes_stay(rental):
    run = rental.start_waiting()
    os.killpg(run.pid, signal.SIGINT)
    run.wait(timeout=60)
    eventually(lambda: "The nodes are still up" in run.log.read_text(), "the advice")
    assert rental.is_up
