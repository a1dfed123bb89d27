"""The short form of a report."""

import itertools

from ..text.names import counted, listed
from ..text.tables import table
from .report import VERDICT_LABELS, Report

MAX_ROWS = 20
HEADINGS = ("VERDICT", "NODE", "CHECK", "DETAIL")


def tally(report: Report) -> str:
    parts = [f"{count} {VERDICT_LABELS[verdict]}" for verdict, count in report.counts.items() if count]
    return f"{counted(len(report.verdicts), 'node')}: {', '.join(parts)}."


def problems(report: Report) -> str:
    """A row for each problem, and below the rows each piece of advice once. Empty if all passed."""
    found = report.problems()
    shown = dict(itertools.islice(found.items(), MAX_ROWS))
    if not shown:
        return ""
    # The last column is the evidence, which `tables.table` would cut short.
    starts = table(HEADINGS[:-1], [(own.verdict, listed(nodes, 3), own.check) for own, nodes in shown.items()])
    width = max(map(len, starts.splitlines()))
    details = [HEADINGS[-1], *(own.detail for own in shown)]
    lines = [f"{start:{width}}  {detail}" for start, detail in zip(starts.splitlines(), details, strict=True)]
    if len(found) > len(shown):
        lines.append(f"... and {len(found) - len(shown)} more, which the page lists.")
    advice = dict.fromkeys(f"{own.check}: {own.advice}" for own in shown if own.advice)
    return "\n".join(map(printable, [*lines, "", *advice]))


def printable(line: str) -> str:
    """A node's text must not move the cursor or recolour the screen."""
    return "".join(character if character.isprintable() else " " for character in line)
