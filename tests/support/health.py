"""Running health.yml in a lab."""

import json


def run_health(lab, variables=None, **options):
    """The play's result. Its `findings` hold each by node and check, and its `alarms` those that are no pass."""
    limits = {"health_thresholds": {"disk_space": 0}}  # the lab's disk is the developer's
    result = lab.playbook("health", limits | (variables or {}), **options)
    assert "The report is runs/health/report.html" in result.stdout, result.stdout
    nodes = json.loads((lab.dir / "runs/health/report.json").read_text())["nodes"]
    result.findings = {(name, own["check"]): own for name, node in nodes.items() for own in node["findings"]}
    result.alarms = {key: own for key, own in result.findings.items() if own["verdict"] != "pass"}
    result.verdicts = {key: own["verdict"] for key, own in result.alarms.items()}
    assert bool(result.returncode) == ("fail" in result.verdicts.values()), result.stdout
    return result
