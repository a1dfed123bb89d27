"""Declare the play state of the benchmark role."""

from typing import Any

from ...module_utils.benchmark.facts import BenchmarkFacts
from ...module_utils.benchmark.model import TestCase, TestResult
from ...module_utils.common.errors import MusterError
from ..ansible_ext.action import NodeAction, Result
from ..ansible_ext.play_state import PerHost, PlayState, Shared
from .nodes import BenchmarkNode
from .options import BenchmarkOptions
from .scheduler import BenchmarkScheduler


class BenchmarkState(PlayState):
    options = PerHost[BenchmarkOptions]()
    host_variables = PerHost[dict[str, Any]]()
    facts = PerHost[BenchmarkFacts]()
    nodes = PerHost[BenchmarkNode]()
    lost = PerHost[str]()  # the error of a node that has dropped out
    scheduler = Shared[BenchmarkScheduler]()
    # The current round.
    round_id = Shared[str]()
    token = Shared[str]()
    tests = PerHost[list[TestCase]]()
    folder = PerHost[str]()  # on the node
    results = PerHost[list[TestResult]]()


def call_node(action: NodeAction, state: BenchmarkState, function: str, args: dict[str, Any]) -> Result | None:
    """Return None if the call fails. The node then drops out with a finding, and the other nodes continue."""
    try:
        return action.call(function, action.home_args(action.settings("common")) | args)
    except MusterError as error:
        state.lost[action.host] = one_line(error)
        return None


def one_line(error: MusterError) -> str:
    return " ".join(str(error).split())
