"""Filter that parses the output of ib_write_bw, ib_write_lat and the other perftest programs."""

from collections.abc import Callable
from typing import Any

from ..module_utils.benchmark.perftest_output import read_perftest
from ..plugin_utils.ansible_ext.filter_input import lines_of

DOCUMENTATION = """
name: perftest
short_description: Parse the output of ib_write_bw, ib_write_lat or another perftest program
description:
  - Reads the printed table in any of its units, or the file of C(--out_json). C(MB/sec) is taken as MiB/s, which it is.
  - Where the largest size has several rows, as with C(--run_infinitely), their median counts.
author: The Muster maintainers
options:
  _input:
    description: The output, as text or as a list of lines. Include standard error, which holds the reasons.
    type: raw
    required: true
"""

EXAMPLES = """
- name: Check that the link carries 360 Gb/s
  ansible.builtin.assert:
    that: result.ok and result.gbps >= 360
  vars:
    result: "{{ lookup('file', 'ib_write_bw.log') | muster.cluster.perftest }}"
"""

RETURN = """
_value:
  description: The result. Unless RV(_value.ok), it has no rows and its figures are null.
  type: dict
  contains:
    ok:
      description: Whether the test ran to its end and measured something.
      type: bool
    reason:
      description: Why not, with the line that shows it.
      type: str
    size_bytes:
      description: The largest message size.
      type: int
    gbps:
      description: The average bandwidth at the largest size, in Gb/s. Null for a latency test.
      type: float
    latency_us:
      description: The typical latency at the largest size, in microseconds. Null for a bandwidth test.
      type: float
    rows:
      description: Each with C(size_bytes), C(iterations), C(gbps), C(peak_gbps), C(latency_us) and C(p99_us).
      type: list
      elements: dict
"""


def perftest(output: object) -> dict[str, Any]:
    return dict(read_perftest("\n".join(lines_of(output, "perftest"))))


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"perftest": perftest}
