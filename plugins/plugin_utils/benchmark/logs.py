"""Write one log per node, with every command of the benchmark and its output."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from ...module_utils.common.files import write_atomic
from .verdicts import CompletedTest


def write_logs(folder: Path, by_check: dict[str, list[CompletedTest]]) -> None:
    tests = [(check, completed) for check in by_check for completed in by_check[check]]
    lines: dict[str, list[str]] = defaultdict(list)
    for check, completed in sorted(tests, key=lambda item: (item[1].round, item[1].test["id"])):
        for node in completed.results:
            lines[node].extend(_section(node, check, completed))
    shutil.rmtree(folder, ignore_errors=True)
    for node in lines:
        write_atomic(folder / f"{quote(node, safe='')}.log", "\n".join([*lines[node], ""]))


def _section(node: str, check: str, completed: CompletedTest) -> Iterator[str]:
    result = completed.results[node]
    others = [name for name in completed.nodes if name != node]
    heading = f"== Round {completed.round}: {check}"
    if others:
        heading += f", with {others[0]}" if len(others) == 1 else f", with {len(others)} nodes"
    yield heading
    yield from filter(None, [result["connection_error"], result["node_error"]])
    for program in result["programs"]:
        if program["command"]:
            yield f"$ {program['command']}"
            yield program["output"].rstrip()
            yield "[stopped]" if program["code"] is None else f"[exit code {program['code']}]"
        else:
            yield program["output"]
    if result["transport"] and result["transport"]["network"]:
        yield f"NCCL's network: {json.dumps(result['transport'])}"
