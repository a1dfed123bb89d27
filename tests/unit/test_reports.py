"""Test a report's terminal table, JSON, metrics and HTML page."""

import json
import shlex
from html.parser import HTMLParser

import pytest
from ansible_collections.muster.cluster.plugins.module_utils.common.errors import MusterError
from ansible_collections.muster.cluster.plugins.module_utils.preflight.model import Finding
from ansible_collections.muster.cluster.plugins.plugin_utils.reports import history
from ansible_collections.muster.cluster.plugins.plugin_utils.reports.publish import publish
from support import health_data

HOSTILE_TEXT = "</td><script>alert(1)</script>\"' onload=x {{ 7*7 }} \\ \x1b[2J\n`<b>` é"
PASS, FAIL = Finding("a", "pass", "fine"), Finding("b", "fail", "mlx5_4 is Down", "Reseat it.")


class FakeAction:
    """The part of an action that `publish` uses."""

    check_mode = False

    def __init__(self, folder):
        self.folder, self.output, self.error = folder / "kind", "", None

    def settings(self, *roles):
        return {"muster_output": str(self.folder.parent)}

    def say(self, text, color=None):
        self.output += f"{text}\n"

    def publish(self, findings, measurements=None):
        try:
            publish(self, "kind", findings, measurements)
        except MusterError as error:
            self.error = str(error)

    def read(self, name):
        return (self.folder / name).read_text()


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def shape(self):
        return {(tag, *attributes) for tag, attributes in self.elements}


@pytest.fixture
def action(tmp_path):
    return FakeAction(tmp_path)


def measured(node, text="mlx5_0:1", gbps=392.5, sizes=(1 << 20, 1 << 30), busbw=360.0):
    rail = {"node": node, "rail": 0, "port": text, "peer": text, "link_gbps": 400, "gbps": gbps, "latency_us": 2.5}
    points = [{"size_bytes": size, "busbw": busbw} for size in sizes]
    curve = {"name": text, "check": text, "nodes": [node], "points": points, "expected_busbw": None}
    return {"rails": [rail | {"verdict": "pass" if gbps else "unknown"}], "curves": [curve]}


def test_the_worst_comes_first_and_only_a_failure_rules_a_node_out(action):
    unknown = Finding("c", "unknown", "no log", "Use root.")
    action.publish(
        {"n-10": [FAIL, unknown], "n-2": [Finding("a", "warn", "old", "Update.")], "n-1": [unknown], "n-0": []}
    )
    assert [line.split()[0] for line in action.output.splitlines()[1:4]] == ["fail", "warn", "unknown"]
    assert "n-1 and n-10" in action.output
    assert action.error == "n-10 failed. Nodes without a failure: --limit n-0,n-1,n-2"
    stored = json.loads(action.read("report.json"))
    assert [node["verdict"] for node in stored["nodes"].values()] == ["unknown", "unknown", "warn", "fail"]
    assert (stored["format_version"], stored["nodes"]["n-10"]["findings"][0]) == (1, vars(FAIL))


def test_with_no_usable_node_there_is_no_limit_since_an_empty_one_means_all(action):
    action.publish({"a": [FAIL]})
    assert "--limit" not in action.output + action.error + action.read("report.html")


def test_metrics_have_one_sample_for_each_series_in_base_units(action):
    action.publish({"a": [PASS, FAIL, Finding("b", "pass", "another rail")]}, measured("a"))
    samples = [line for line in action.read("report.prom").splitlines() if not line.startswith("#")]
    assert samples[1:] == [
        'muster_kind_node_verdict{node="a"} 3',
        'muster_kind_check_verdict{node="a",check="a"} 0',
        'muster_kind_check_verdict{node="a",check="b"} 3',
        'muster_kind_rail_bytes_per_second{node="a",port="mlx5_0:1"} 49062500000',
        'muster_kind_rail_latency_seconds{node="a",port="mlx5_0:1"} 2.5e-06',
        'muster_kind_bus_bytes_per_second{check="mlx5_0:1",test="mlx5_0:1"} 360000000000',
    ]


def test_text_from_nodes_stays_text(action):
    def report(text):
        action.publish({text: [Finding(text, "warn", text, f"`x` {text}")], "b": [FAIL]}, measured(text, text))
        return ParsedPage(action.read("report.html")), action.read("report.prom")

    (plain_page, plain_metrics), (page, metrics) = report("plain"), report(HOSTILE_TEXT)
    assert page.shape == plain_page.shape
    assert HOSTILE_TEXT in page.text
    assert "\x1b" not in action.output + action.error
    assert metrics.count("\n") == plain_metrics.count("\n")
    assert r"</script>\"' onload=x {{ 7*7 }} \\ " in metrics


def test_bytes_that_are_not_utf8_leave_the_files_valid(action):
    action.publish({"a": [Finding("a", "warn", "caf\udce9", "x")]}, measured("a", "caf\udce9"))
    assert "caf" in action.read("report.html")
    assert "caf" in action.read("report.prom")


def test_the_page_needs_nothing_else_and_has_figures_only_with_measurements(action):
    action.publish({"a": [PASS]})
    assert "svg" not in dict(ParsedPage(action.read("report.html")).elements)
    action.publish({"a": [PASS]}, measured("a"))
    page = ParsedPage(action.read("report.html"))
    assert {"rails", "curves", "grid"} <= {attributes.get("id") for _, attributes in page.elements}
    assert not {"script", "src", "href"} & {word for shape in page.shape for word in shape}


@pytest.mark.parametrize("options", [{"gbps": None}, {"gbps": 0.0, "busbw": 0.0}, {"sizes": [0]}, {"busbw": 0.003}])
def test_figures_that_are_absent_zero_or_tiny_can_be_drawn(action, options):
    action.publish({"a": [PASS]}, measured("a", **options))
    [trace] = [attributes for tag, attributes in ParsedPage(action.read("report.html")).elements if tag == "polyline"]
    assert all(0 <= float(number) <= 500 for number in trace["points"].replace(",", " ").split())


def test_a_thousand_nodes_make_a_short_table_a_small_page_and_a_limit_file(action):
    nodes = health_data.cluster(1024)
    for number in range(100):
        nodes[f"node-{number}"].deep["gpus"]["vitals"][0]["ecc_uncorrected"] = number + 1
    action.publish(health_data.judged(nodes))
    assert len(action.output.splitlines()) < 30
    assert len(action.read("report.html")) < 500_000
    assert shlex.split(action.error)[-1] == f"@{action.folder}/usable-nodes.txt"
    assert action.read("usable-nodes.txt").split() == list(nodes)[100:]


def test_a_folder_that_cannot_be_written_still_shows_the_table(action):
    action.folder.write_text("a file")
    action.publish({"a": [FAIL]})
    assert "mlx5_4 is Down" in action.output
    assert "Set muster_output" in action.error


def test_a_newer_history_is_refused_and_a_truncated_one_is_empty(tmp_path):
    (tmp_path / history.NAME).write_text('{"format_ver')
    assert history.load(tmp_path) == {}
    (tmp_path / history.NAME).write_text('{"format_version": 2}')
    with pytest.raises(MusterError, match="Upgrade"):
        history.load(tmp_path)
