"""A report as one HTML file that needs no script and no network."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import jinja2

from ..checks.model import Finding, Verdict
from ..text.names import counted, listed
from ..text.units import figure
from . import figures
from .report import VERDICT_LABELS, WORST_FIRST, Report, worst

MARKS = {"fail": "✕", "warn": "!", "unknown": "?", "pass": "✓"}  # colour alone fails in print and for many readers
MAX_ROWS = 16  # beyond this, nodes whose rows look the same share one
MAX_OPEN = 12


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
    detail: str  # the commonest
    varies: bool


def page(report: Report) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(counted=counted, listed=listed, figure=figure, marks=MARKS, standings=VERDICT_LABELS)
    checks, problems = _checks(report), list(report.problems().items())
    measured = report.measurements or {"rails": [], "curves": []}
    return templates.get_template("page.html.j2").render(
        report=report,
        headline=_headline(report),
        problems=problems[:MAX_OPEN],
        more_problems=problems[MAX_OPEN:],
        checks=checks,
        rows=_rows(report),
        passed=_passed(report, checks),
        heat=figures.heat_map(measured["rails"]),
        charts=figures.charts(measured["curves"]),
    )


def _headline(report: Report) -> str:
    count, total = report.counts[report.verdict], len(report.verdicts)
    everyone = {1: "The node", 2: "Both nodes"}.get(total, f"All {total} nodes")
    outcome = {
        "fail": "failed",
        "warn": "has a warning" if count == 1 else "have warnings",
        "unknown": "could not be fully checked",
        "pass": "passed",
    }
    return f"{everyone if count == total else f'{count} of {total} nodes'} {outcome[report.verdict]}"


def _checks(report: Report) -> list[str]:
    """In the order of the node that had the most."""
    fullest_first = sorted(report.findings.values(), key=len, reverse=True)
    return list(dict.fromkeys(finding.check for findings in fullest_first for finding in findings))


def _rows(report: Report) -> list[GridRow]:
    """Worst first. A node with a fault or a warning always has a row of its own."""
    rows: dict[object, GridRow] = {}
    for node in sorted(report.verdicts, key=lambda node: WORST_FIRST.index(report.verdicts[node])):
        cells = _cells(report.findings[node])
        alone = len(report.verdicts) <= MAX_ROWS or report.verdicts[node] in ("fail", "warn")
        look = node if alone else frozenset((check, cell.verdict) for check, cell in cells.items())
        rows.setdefault(look, GridRow([], cells)).nodes.append(node)
    return list(rows.values())


def _cells(findings: list[Finding]) -> dict[str, GridCell]:
    by_check = defaultdict(list)
    for finding in findings:
        by_check[finding.check].append(finding)
    return {
        check: GridCell(verdict, "; ".join(finding.detail for finding in own if finding.verdict == verdict))
        for check, own in by_check.items()
        for verdict in [worst(finding.verdict for finding in own)]
    }


def _passed(report: Report, checks: list[str]) -> list[PassedCheck]:
    details: dict[str, Counter[str]] = defaultdict(Counter)
    for findings in report.findings.values():
        for check, cell in _cells(findings).items():
            if cell.verdict == "pass":
                details[check][cell.detail] += 1
    return [
        PassedCheck(check, own.total(), own.most_common(1)[0][0], len(own) > 1)
        for check in checks
        if (own := details[check])
    ]
