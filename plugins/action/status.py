"""The steps of the status role."""

from ..plugin_utils.ansible_ext import desk
from ..plugin_utils.ansible_ext.action import Result
from ..plugin_utils.runs import summary
from ..plugin_utils.runs.action import RunsAction


class ActionModule(RunsAction):
    def step_choose(self) -> Result:
        catalog = self.catalog()
        self.choose(catalog.named_or_latest(self.run_name) if catalog.runs or self.run_name else None)
        desk.put("records", [catalog.record(info) for info in catalog.current])
        return {}

    def step_collect(self) -> Result:
        self.collect_chosen()
        return {}

    def step_report(self) -> Result:
        if not (run := desk.get("chosen")):
            self.say("The nodes have no runs.")
            return {}
        record, folder = self.save_record(run)
        records = [record if each["id"] == record["id"] else each for each in desk.get("records")]
        self.say(summary.of_runs(records) + (f"\n\n{summary.of_nodes(record)}" if record["nodes"] else ""))
        self.say(summary.of_run(record, folder), summary.color(record))
        return {}
