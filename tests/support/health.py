"""Running health.yml in a lab."""

import json


def run_health(lab, variables=None, **options):
    """The play's result. Its `findings` hold each by node and check, and its `alarms` those that are no pass."""
    limits = {"health_thresholds": {"disk_space": 0}}  # the lab's disk is the developer's
    result = lab.playbook("health", limits | (variables or {}), **options)
    assert "The report is runs/health/report.html" in result.stdout, result.stdout
    nodes = json.loads((lab.dir / "runs/health/report.json").read_text())["nodes"]
    result.findings = {
        (name, finding["check"]): finding for name, node in nodes.items() for finding in node["findings"]
    }
    result.alarms = {key: finding for key, finding in result.findings.items() if finding["verdict"] != "pass"}
    result.verdicts = {key: finding["verdict"] for key, finding in result.alarms.items()}
    assert bool(result.returncode) == ("fail" in result.verdicts.values()), result.stdout
    return result
