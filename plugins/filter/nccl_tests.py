"""Filter that parses the output of all_reduce_perf and the other programs of nccl-tests."""

from collections.abc import Callable
from typing import Any

from ..module_utils.benchmark.nccl_output import read_nccl_tests
from ..plugin_utils.ansible_ext.filter_input import lines_of

DOCUMENTATION = """
name: nccl_tests
short_description: Parse the output of all_reduce_perf or another program of nccl-tests
description:
  - Reads old and new layouts, with or without NCCL's own lines among the rows. Of several tables, the last counts.
  - Wrong values, a table without its end, and a test with one rank are not C(ok).
author: The Muster maintainers
options:
  _input:
    description: The output, as text or as a list of lines. Include standard error, which holds the reasons.
    type: raw
    required: true
"""

EXAMPLES = """
- name: Check that the all-reduce reaches 350 GB/s over 16 ranks
  ansible.builtin.assert:
    that: result.ok and result.ranks == 16 and result.busbw >= 350
  vars:
    result: "{{ lookup('file', 'all_reduce_perf.log') | muster.cluster.nccl_tests }}"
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
    busbw:
      description: The out-of-place bus bandwidth at the largest size, in GB/s. The footer's average is lower.
      type: float
    ranks:
      description: The number of ranks, where the output lists them.
      type: int
    checked:
      description: Whether the test compared its results with the right ones.
      type: bool
    wrong:
      description: Whether any differed.
      type: bool
    rows:
      description: Each with C(size_bytes), C(time_us), C(algbw), C(busbw) and C(in_place_busbw).
      type: list
      elements: dict
"""


def nccl_tests(output: object) -> dict[str, Any]:
    return dict(read_nccl_tests("\n".join(lines_of(output, "nccl_tests"))))


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"nccl_tests": nccl_tests}
