"""The supervisor's trace stays small."""

import subprocess
import sys

from support import ROOT

FLOOD = """
import asyncio, pathlib, sys
from plugins.module_utils.supervisor import trace
trace.start(pathlib.Path(sys.argv[1]))
for batch in range(4):
    for _ in range(500):
        trace.logger.info("batch %d %s", batch, "x" * 5000)
    asyncio.run(trace.flush())
"""


def test_a_flood_of_long_lines_leaves_two_small_files(tmp_path):
    subprocess.run([sys.executable, "-c", FLOOD, tmp_path], cwd=ROOT, check=True)
    assert {path.name: path.stat().st_size <= 128 << 10 for path in tmp_path.iterdir()} == {
        "trace.log": True,
        "trace.log.1": True,
    }
    assert "batch 3" in (tmp_path / "trace.log").read_text()
