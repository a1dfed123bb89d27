"""Format the tables of `status`: all runs side by side, and the nodes of one."""

import shlex

from ...module_utils.common.run_model import JobDescription, RunState, blame
from ...module_utils.common.units import duration
from ...module_utils.runs.log import readable
from ..text.tables import table
from .record import Participation, Record
from .slurm import describe

MAX_ARGUMENTS_WIDTH = 48
MAX_WORD_WIDTH = 24  # if the arguments are too long; a path's end says most


def of_runs(records: list[Record]) -> str:
    arguments = _arguments([record.get("job") for record in records])
    rows = [
        (
            record["name"],
            record["state"],
            sum(node["state"] != Participation.REPLACED for node in record["nodes"]),
            record["attempts"],
            duration(record["seconds"]),
            _loss(record),
            words or None,
            _news(record),
        )
        for record, words in zip(records, arguments, strict=True)
    ]
    return table(("RUN", "STATE", "NODES", "ATTEMPTS", "TIME", "LOSS", "ARGUMENTS", "CAUSE OR LAST LINE"), rows)


def of_nodes(record: Record) -> str:
    rows = [
        (node["name"], node["node_rank"], node["state"], node["exit_code"], node["last_line"])
        for node in record["nodes"]
    ]
    return table(("NODE", "RANK", "STATE", "EXIT", "LAST LINE"), rows)


def _loss(record: Record) -> str | None:
    values = record["metrics"]["values"] if record["metrics"] else {}
    name = "loss" if "loss" in values else next((name for name in values if name.endswith("loss")), None)
    return None if name is None else f"{float(values[name]):.5g}"


def _arguments(jobs: list[JobDescription | None]) -> list[str]:
    """Each job's arguments. Where they are too long, those that all runs of its script share are left out."""
    options = [_grouped_words(job) if job else [] for job in jobs]
    cells = []
    for job, own in zip(jobs, options, strict=True):
        text = " ".join(own)
        if job and len(text) > MAX_ARGUMENTS_WIDTH:
            peers = [
                each for other, each in zip(jobs, options, strict=True) if other and other["script"] == job["script"]
            ]
            if 0 < len(special := [option for option in own if not all(option in each for each in peers)]) < len(own):
                text = " ".join(["...", *special])
        words = text.split()
        if len(text) > MAX_ARGUMENTS_WIDTH:
            words = [word if len(word) <= MAX_WORD_WIDTH else f"...{word[3 - MAX_WORD_WIDTH :]}" for word in words]
        text = readable(" ".join(words))
        cells.append(text if len(text) <= MAX_ARGUMENTS_WIDTH else f"{text[: MAX_ARGUMENTS_WIDTH - 3]}...")
    return cells


def _grouped_words(job: JobDescription) -> list[str]:
    """The words of the shell line and the arguments, with each option joined to its value."""
    options: list[str] = []
    wants_value = False
    for word in [*(job["command"] or "").split(), *map(shlex.quote, job["args"])]:
        if wants_value and not word.startswith("--"):
            options[-1] += f" {word}"
            wants_value = False
        else:
            options.append(word)
            wants_value = word.startswith("-") and "=" not in word
    return options


def _news(record: Record) -> str:
    if record["cause"] and record["slurm"] and record["cause"]["id"] == "stopped":
        return record["cause"]["evidence"]
    if record["cause"]:
        return blame(record["cause"])
    if awaited := record.get("waiting_for"):
        return f"waits for {awaited}"
    if record["slurm"] and record["state"] == RunState.PENDING:
        return describe(record["slurm"])
    return next((node["last_line"] for node in record["nodes"] if node["node_rank"] == 0), "")
