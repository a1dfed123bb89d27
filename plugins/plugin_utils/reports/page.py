"""Render the report of health.yml or benchmark.yml as HTML."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from ...module_utils.preflight.model import Finding, Verdict
from . import figures
from .rendering import render
from .report import VERDICT_LABELS, WORST_FIRST, Report, worst

# Colour alone fails in print and for many readers.
MARKS = {Verdict.FAIL: "✕", Verdict.WARN: "!", Verdict.UNKNOWN: "?", Verdict.PASS: "✓"}
MAX_ROWS = 16  # beyond this, nodes whose rows look the same share one
MAX_PROBLEMS_SHOWN = 12


@dataclass(frozen=True)
class GridCell:
    verdict: Verdict
    detail: str


@dataclass(frozen=True)
class GridRow:
    nodes: list[str]
    cells: dict[str, GridCell]


@dataclass(frozen=True)
class PassedCheck:
    check: str
    nodes: int
    detail: str  # the most common one
    varies: bool


def page(report: Report) -> str:
    checks, problems = _checks(report), list(report.problems().items())
    measured = report.measurements or {"rails": [], "curves": []}
    return render(
        "page.html.j2",
        marks=MARKS,
        labels=VERDICT_LABELS,
        report=report,
        headline=_headline(report),
        problems=problems[:MAX_PROBLEMS_SHOWN],
        more_problems=problems[MAX_PROBLEMS_SHOWN:],
        checks=checks,
        rows=_rows(report),
        passed=_passed(report, checks),
        heat=figures.heat_map(measured["rails"]),
        charts=figures.charts(measured["curves"]),
        burn=measured.get("burn"),
    )


def _headline(report: Report) -> str:
    count, total = report.counts[report.verdict], len(report.verdicts)
    all_nodes = {1: "The node", 2: "Both nodes"}.get(total, f"All {total} nodes")
    outcome = {
        Verdict.FAIL: "failed",
        Verdict.WARN: "has a warning" if count == 1 else "have warnings",
        Verdict.UNKNOWN: "could not be fully checked",
        Verdict.PASS: "passed",
    }
    subject = all_nodes if count == total else f"{count} of {total} nodes"
    return f"{subject} {outcome[report.verdict]}"


def _checks(report: Report) -> list[str]:
    """All check names, in the order of the node with the most findings."""
    longest_first = sorted(report.findings.values(), key=len, reverse=True)
    return list(dict.fromkeys(finding.check for findings in longest_first for finding in findings))


def _rows(report: Report) -> list[GridRow]:
    """Worst first. A node with a fault or a warning always has a row of its own."""
    rows: dict[object, GridRow] = {}
    for node in sorted(report.verdicts, key=lambda node: WORST_FIRST.index(report.verdicts[node])):
        cells = _cells(report.findings[node])
        own_row = len(report.verdicts) <= MAX_ROWS or report.verdicts[node] in (Verdict.FAIL, Verdict.WARN)
        key = node if own_row else frozenset((check, cell.verdict) for check, cell in cells.items())
        rows.setdefault(key, GridRow([], cells)).nodes.append(node)
    return list(rows.values())


def _cells(findings: list[Finding]) -> dict[str, GridCell]:
    by_check = defaultdict(list)
    for finding in findings:
        by_check[finding.check].append(finding)
    cells = {}
    for check, group in by_check.items():
        verdict = worst(finding.verdict for finding in group)
        cells[check] = GridCell(verdict, "; ".join(finding.detail for finding in group if finding.verdict == verdict))
    return cells


def _passed(report: Report, checks: list[str]) -> list[PassedCheck]:
    details: dict[str, Counter[str]] = defaultdict(Counter)
    for findings in report.findings.values():
        for check, cell in _cells(findings).items():
            if cell.verdict == Verdict.PASS:
                details[check][cell.detail] += 1
    return [
        PassedCheck(check=check, nodes=counts.total(), detail=counts.most_common(1)[0][0], varies=len(counts) > 1)
        for check in checks
        if (counts := details[check])
    ]
