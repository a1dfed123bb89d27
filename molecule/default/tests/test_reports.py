"""What the roles health and benchmark report."""

import json
import os
from pathlib import Path

import testinfra

RUNS = Path(os.environ["MOLECULE_EPHEMERAL_DIRECTORY"], "runs")


def nodes(report):
    return json.loads((RUNS / report / "report.json").read_text())["nodes"]


def test_health_judges_each_container():
    assert list(nodes("health")) == ["muster-0", "muster-1"]
    for node in nodes("health").values():
        verdicts = {finding["verdict"] for finding in node["findings"]}
        assert "pass" in verdicts and "fail" not in verdicts


def test_the_benchmark_reports_what_the_nodes_build_printed():
    [finding] = [each for each in nodes("benchmark")["muster-1"]["findings"] if each["check"] == "nccl_tests_node"]
    assert (finding["verdict"], finding["detail"]) == ("pass", "370 GB/s at 4.29 GB over 2 ranks")


def test_no_process_of_the_user_is_left():
    assert testinfra.get_host("podman://muster-1").run("pgrep -a -u trainer").stdout == ""
