"""Define a report of findings by node, its summaries and its stored form."""

import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ...module_utils.common.names import natural_key
from ...module_utils.preflight.model import Finding, Verdict
from .measurements import Measurements

FORMAT_VERSION = 1
WORST_FIRST: tuple[Verdict, ...] = (Verdict.FAIL, Verdict.WARN, Verdict.UNKNOWN, Verdict.PASS)
VERDICT_LABELS = {
    Verdict.FAIL: "failed",
    Verdict.WARN: "with warnings",
    Verdict.UNKNOWN: "not fully checked",
    Verdict.PASS: "passed",
}


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """With no verdicts at all, the result is "unknown"."""
    return min(verdicts, key=WORST_FIRST.index, default=Verdict.UNKNOWN)


@dataclass(frozen=True)
class Report:
    kind: str
    created: datetime
    findings: dict[str, list[Finding]]  # nodes in natural order
    verdicts: dict[str, Verdict]
    measurements: Measurements | None

    @classmethod
    def of(cls, kind: str, findings: dict[str, list[Finding]], measurements: Measurements | None = None) -> "Report":
        ordered = {node: findings[node] for node in sorted(findings, key=natural_key)}
        verdicts = {node: worst(finding.verdict for finding in ordered[node]) for node in ordered}
        return cls(kind, datetime.now(UTC).replace(microsecond=0), ordered, verdicts, measurements)

    def nodes(self, *verdicts: Verdict) -> list[str]:
        return [node for node, verdict in self.verdicts.items() if verdict in verdicts]

    @property
    def usable(self) -> list[str]:
        """Without root some checks stay unknown on every node, so only a failure rules a node out."""
        return self.nodes(Verdict.PASS, Verdict.UNKNOWN, Verdict.WARN)

    @property
    def limit(self) -> str:
        return shlex.join(["--limit", ",".join(self.usable)])

    @property
    def verdict(self) -> Verdict:
        return worst(self.verdicts.values())

    @property
    def counts(self) -> dict[Verdict, int]:
        counts = Counter(self.verdicts.values())
        return {verdict: counts[verdict] for verdict in WORST_FIRST}

    def problems(self) -> dict[Finding, list[str]]:
        """Each finding that did not pass, with all the nodes that have it, worst first."""
        nodes: dict[Finding, list[str]] = {}
        for node, findings in self.findings.items():
            for finding in findings:
                if finding.verdict != Verdict.PASS:
                    nodes.setdefault(finding, []).append(node)
        return dict(sorted(nodes.items(), key=lambda item: WORST_FIRST.index(item[0].verdict)))

    def by_check(self, node: str) -> dict[str, Verdict]:
        """A check may have several findings on one node, such as one for each rail."""
        verdicts: dict[str, Verdict] = {}
        for finding in self.findings[node]:
            verdicts[finding.check] = worst([finding.verdict, verdicts.get(finding.check, Verdict.PASS)])
        return verdicts

    def stored(self) -> dict[str, Any]:
        nodes = {
            node: {"verdict": self.verdicts[node], "findings": [vars(finding) for finding in findings]}
            for node, findings in self.findings.items()
        }
        return {
            "format_version": FORMAT_VERSION,
            "created": self.created.isoformat(),
            "verdict": self.verdict,
            "nodes": nodes,
            **({"measurements": self.measurements} if self.measurements else {}),
        }
