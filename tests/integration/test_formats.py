"""What earlier releases stored still opens. Each folder of tests/formats is as one of them left it: never edit it."""

import json
import shutil

import pytest
from support import ROOT

HOME = {"muster_home": "/home/trainer/.muster"}
STATE = "node/runs/kept/node-0/state.json"


@pytest.fixture(params=sorted(ROOT.glob("tests/formats/*")), ids=lambda folder: folder.name)
def lab(request, make_lab):
    lab = make_lab(1)
    shutil.copytree(request.param, lab.dir, dirs_exist_ok=True)
    (lab.dir / "output").rename(lab.dir / "runs")
    (lab.dir / "source").mkdir()
    (lab.dir / "source/new.txt").touch()
    lab.hosts[0].mount(lab.dir / "node", HOME["muster_home"])
    return lab


def read(lab, name):
    return json.loads((lab.dir / name).read_text())


def test_a_record_a_node_s_state_a_snapshot_and_a_job_file_open(lab):
    stored = read(lab, "runs/kept/run.json")
    assert lab.playbook("status", HOME).returncode == 0
    assert read(lab, "runs/kept/run.json").items() >= stored.items()

    shutil.rmtree(lab.dir / "node/work/kept/out")
    result = lab.playbook("train", args=["-e", "@job.yml"])
    assert "resume=1 hello --lr 0.1 --resume" in result.stdout
    assert (lab.dir / "node/work/kept/out/model").read_text() == "step of node-0\n" * 2
    assert [path.name for path in lab.dir.glob("node/work/kept/*.txt")] == ["new.txt"]
    assert read(lab, f"runs/kept/earlier/{stored['id']}/run.json").items() >= stored.items()


@pytest.mark.parametrize("latest", [False, True])
def test_a_snapshot_is_fetched_although_its_folder_is_gone(lab, latest):
    shutil.rmtree(lab.dir / "node/work/kept/out")
    result = lab.playbook("fetch", HOME | {"fetch_latest": latest})
    assert result.returncode == 0, result.stdout
    assert (lab.dir / "runs/kept/files/out/model").read_text() == "step of node-0\n"


def test_a_report_keeps_its_keys(lab):
    stored = read(lab, "runs/health/report.json")
    assert lab.playbook("health").returncode == 0
    report = read(lab, "runs/health/report.json")
    assert report["created"] != stored["created"] and report.keys() >= stored.keys()
    old, new = (each["nodes"]["node-0"]["findings"] for each in (stored, report))
    assert {finding["check"] for finding in new} >= {finding["check"] for finding in old}
    assert new[0].keys() >= old[0].keys()


@pytest.mark.parametrize(
    ("playbook", "name"), [("status", "runs/kept/run.json"), ("status", STATE), ("health", "runs/health/report.json")]
)
def test_a_newer_format_is_refused_and_left_alone(lab, playbook, name):
    newer = read(lab, name) | {"format_version": 99}
    (lab.dir / name).write_text(json.dumps(newer))
    result = lab.playbook(playbook, HOME)
    assert result.returncode != 0
    assert "has format version 99" in result.stdout and "Upgrade Muster" in result.stdout
    assert read(lab, name) == newer
