"""Print a report and write its files, as the last step of health.yml and benchmark.yml."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path

from ansible import constants

from ...module_utils.common.errors import MusterError
from ...module_utils.common.files import read_versioned, replacing, write_json
from ...module_utils.common.names import listed
from ...module_utils.preflight.model import Finding, Verdict
from ..ansible_ext.action import AlreadyReported, NodeAction, Result
from ..ansible_ext.next_command import same_command, short_path
from ..config.settings import controller_path
from . import terminal
from .measurements import Measurements
from .page import page
from .prometheus import metrics
from .report import FORMAT_VERSION, Report

USABLE_NODES_FILE = "usable-nodes.txt"
MAX_LIMIT_LENGTH = 300


def report_folder(action: NodeAction, kind: str) -> Path:
    """The folder for this kind of report. Raises if it holds a later release's report, which would be overwritten."""
    folder = controller_path(action.settings("common")["muster_output"]) / kind
    with writing():
        read_versioned(folder / "report.json", FORMAT_VERSION)
    return folder


def publish(
    action: NodeAction, kind: str, findings: dict[str, list[Finding]], measurements: Measurements | None = None
) -> Result:
    """Show and store the findings, then raise AlreadyReported if any is a `fail`."""
    report, folder = Report.of(kind, findings, measurements), report_folder(action, kind)
    if problems := terminal.problems(report):
        action.say(f"{problems}\n")
    failed = report.nodes(Verdict.FAIL)
    color = constants.COLOR_WARN if problems else constants.COLOR_OK
    action.say(terminal.summary(report), constants.COLOR_ERROR if failed else color)
    if action.check_mode:
        action.say("No report was written, because of --check.")
    else:
        with writing():
            write(report, folder)
        action.say(f"The report is {short_path(folder / 'report.html')}, beside report.json and report.prom.")
    option = report.limit if action.check_mode else limit(report, folder)
    next_step = f"Nodes without a failure: {option}" if report.usable else "Every node has a failure."
    action.say(terminal.printable(next_step))
    if failed:
        raise AlreadyReported(terminal.printable(f"{listed(failed)} failed. {next_step}"))
    action.say(f"Next: {same_command('train')}")
    return {"changed": False}


@contextlib.contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MusterError(f"The report cannot be written: {error}. Set muster_output to a folder of yours.") from error


def write(report: Report, folder: Path) -> None:
    write_json(folder / "report.json", report.stored())
    usable = "".join(f"{node}\n" for node in report.usable)
    for name, text in {"report.prom": metrics(report), "report.html": page(report), USABLE_NODES_FILE: usable}.items():
        with replacing(folder / name) as out:
            out.write(text.encode(errors="replace"))  # one stray byte would make Prometheus drop the whole file


def limit(report: Report, folder: Path) -> str:
    """The --limit option for the usable nodes. A long list is given as a file."""
    if len(report.limit) <= MAX_LIMIT_LENGTH:
        return report.limit
    return shlex.join(["--limit", f"@{short_path(folder / USABLE_NODES_FILE)}"])
