"""The steps of the ofed role: install the RDMA packages, and check the RDMA stack."""

from collections import defaultdict
from typing import Any

from ..module_utils.common.errors import MusterError
from ..module_utils.common.names import listed
from ..module_utils.preflight.model import Finding
from ..module_utils.preflight.preflight import check_rdma
from ..module_utils.probe.facts import Facts
from ..module_utils.topology.placement import HOST_VARIABLES, place_nodes
from ..plugin_utils.ansible_ext.action import NodeAction, Result
from ..plugin_utils.ansible_ext.play_state import PerHost, PlayState

INSTALLED_PACKAGES = "dpkg-query --show --showformat '${db:Status-Status} ${Package}\\n'"


class OfedState(PlayState):
    facts = PerHost[Facts]()
    host_variables = PerHost[dict[str, Any]]()


class ActionModule(NodeAction):
    state = OfedState()
    FIRST_STEP = "install"

    def step_install(self) -> Result:
        settings = self.settings("ofed")
        if not settings["ofed_install"]:
            return {"changed": False}
        if self.call("probe", {})["facts"]["rdma"]["vendor_stack"]:
            self.say(f"{self.host} has MLNX_OFED or DOCA, so the distribution's RDMA packages are not installed.")
            return {"changed": False}
        # Asking dpkg spares a finished node `apt-get update`, and works in check mode without package lists.
        listing = self.shell(INSTALLED_PACKAGES)
        if listing["rc"]:
            raise MusterError(
                f"{self.host} has no working dpkg, and ofed_install is for Debian and Ubuntu. "
                "Install rdma-core with the node's own package manager."
            )
        installed = {line.split()[-1] for line in listing["stdout_lines"] if line.startswith("installed ")}
        missing = [package for package in settings["ofed_packages"] if package not in installed]
        if not missing:
            return {"changed": False}
        if self.check_mode:
            self.say(f"{self.host} would get {listed(missing, 12)}.")
            return {"changed": True}
        wanted = {"name": missing, "update_cache": True, "install_recommends": False, "lock_timeout": 300}
        return self._execute_module("ansible.builtin.apt", wanted, task_vars=self.variables)

    def step_read(self) -> Result:
        self.state.facts[self.host] = self.call("probe", {})["facts"]
        self.state.host_variables[self.host] = self.given(HOST_VARIABLES)
        return {"changed": False}

    def step_judge(self) -> Result:
        facts = {host: self.state.facts[host] for host in self.hosts}
        nodes = place_nodes(facts, self.state.host_variables.all(), need_network=False)
        lines: dict[tuple[str, str], list[str]] = defaultdict(list)
        for host, findings in check_rdma(facts, nodes).items():
            for key in _lines(findings):
                lines[key].append(host)
        failures = []
        for (verdict, text), hosts in lines.items():
            line = f"{listed(hosts)}: {text}"
            if verdict == "fail":
                failures.append(line)
            else:
                (self.warn if verdict == "warn" else self.say)(line)
        if failures:
            raise MusterError("\n".join(failures))
        return {"changed": False}


def _lines(findings: list[Finding]) -> list[tuple[str, str]]:
    """Each problem, or else one line of what passed. Equal nodes get equal lines, which are printed once."""
    lines = [
        (finding.verdict, f"{finding.detail} ({finding.check}). {finding.advice}")
        for finding in findings
        if finding.verdict != "pass"
    ]
    if all(verdict == "unknown" for verdict, __ in lines):
        return [("pass", "; ".join(finding.detail for finding in findings if finding.verdict == "pass") + "."), *lines]
    return [*lines]
