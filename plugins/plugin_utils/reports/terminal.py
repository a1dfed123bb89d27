"""Format a report for the terminal."""

import itertools

from ...module_utils.common.names import counted, listed
from ..text.tables import table
from .report import VERDICT_LABELS, Report

MAX_ROWS = 20
HEADINGS = ("VERDICT", "NODE", "CHECK", "DETAIL")


def summary(report: Report) -> str:
    parts = [f"{count} {VERDICT_LABELS[verdict]}" for verdict, count in report.counts.items() if count]
    return f"{counted(len(report.verdicts), 'node')}: {', '.join(parts)}."


def problems(report: Report) -> str:
    """A row for each problem, and below the rows each piece of advice once. Empty if all passed."""
    found = report.problems()
    shown = dict(itertools.islice(found.items(), MAX_ROWS))
    if not shown:
        return ""
    # The last column is the evidence, which `tables.table` would cut short.
    rows = [(finding.verdict, listed(nodes, 3), finding.check) for finding, nodes in shown.items()]
    starts = table(HEADINGS[:-1], rows)
    width = max(map(len, starts.splitlines()))
    details = [HEADINGS[-1], *(finding.detail for finding in shown)]
    lines = [f"{start:{width}}  {detail}" for start, detail in zip(starts.splitlines(), details, strict=True)]
    if len(found) > len(shown):
        lines.append(f"... and {len(found) - len(shown)} more, which report.html lists.")
    advice = dict.fromkeys(f"{finding.check}: {finding.advice}" for finding in shown if finding.advice)
    return "\n".join(map(printable, [*lines, "", *advice]))


def printable(line: str) -> str:
    """Replace control characters, so that text from a node cannot move the cursor or change colours."""
    return "".join(character if character.isprintable() else " " for character in line)
