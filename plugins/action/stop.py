"""The steps of the stop role: stop a live run, and record how it ended."""

from ..module_utils.common.errors import MusterError
from ..module_utils.common.names import listed
from ..module_utils.common.run_model import is_live
from ..plugin_utils.ansible_ext.action import Result
from ..plugin_utils.runs import summary
from ..plugin_utils.runs.action import RunsAction, RunsState
from ..plugin_utils.runs.record import LIVE, Participation


class StopState(RunsState):
    pass


class ActionModule(RunsAction):
    state = StopState()

    def step_choose(self) -> Result:
        catalog = self.catalog()
        info = catalog.run_to_stop(self.run_name)
        if info is None and catalog.unreachable:
            raise MusterError(
                f"No run is live on the nodes that answered, but {listed(catalog.unreachable)} could not be asked."
            )
        if info is None:
            self.say("No run is live.")
            return {}
        self.choose(info)
        if info.live:
            grace = next(iter(info.statuses.values()))["state"]["limits"]["save_grace"]
            verb = "Would stop" if self.check_mode else "Stopping"
            self.say(f"{verb} {info.run['name']}. Its workers get up to {grace:g} s to save.")
        return {}

    def step_stop(self) -> Result:
        status = self.status
        if status and not self.check_mode:
            self.collect(status["folder"], stop=True)
        return {"changed": bool(status and is_live(status))}

    def step_report(self) -> Result:
        if not self.state.has("run") or self.check_mode:
            return {}
        record, folder = self.save_record()
        self.say(summary.of_run(record, folder), summary.color(record))
        if record["state"] in LIVE:
            raise MusterError(f"{record['name']} is still {record['state']}. Run stop again.")
        if absent := [node["name"] for node in record["nodes"] if node["state"] == Participation.UNREACHABLE]:
            self.warn(f"{listed(absent)} could not be checked. A node stops by itself within launch_peer_timeout.")
        return {}
