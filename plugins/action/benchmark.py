"""Run the steps of the benchmark role."""

from ..plugin_utils.ansible_ext.action import NodeAction, Result
from ..plugin_utils.benchmark import preparation, rounds
from ..plugin_utils.benchmark.state import BenchmarkState


class ActionModule(NodeAction):
    state = BenchmarkState()
    FIRST_STEP = "probe"

    def step_probe(self) -> Result:
        with self.refusing_once():
            preparation.probe_node(self, self.state)
        return {}

    def step_check(self) -> Result:
        preparation.check_nodes(self, self.state)
        return {}

    def step_setup(self) -> Result:
        return {"changed": preparation.set_up_node(self, self.state)}

    def step_plan(self) -> Result:
        rounds.plan(self, self.state)
        return {}

    def step_start(self) -> Result:
        return {"changed": rounds.start(self, self.state)}

    def step_wait(self) -> Result:
        rounds.wait_for_burn(self, self.state)
        return {}

    def step_collect(self) -> Result:
        rounds.collect(self, self.state)
        return {}

    def step_report(self) -> Result:
        return {} if self.check_mode else rounds.report(self, self.state)
