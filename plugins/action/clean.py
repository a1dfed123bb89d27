"""The steps of the clean role: measure the disk use, ask, and remove ended runs and unused environments."""

from ..module_utils.common.errors import MusterError
from ..module_utils.common.names import counted, listed
from ..module_utils.common.units import size
from ..module_utils.operations.cleaning import DATA, Item
from ..plugin_utils.ansible_ext.action import Result
from ..plugin_utils.ansible_ext.next_command import next_command
from ..plugin_utils.ansible_ext.play_state import PerHost, Shared
from ..plugin_utils.runs.action import RunsAction, RunsState
from ..plugin_utils.text.tables import table


class CleanState(RunsState):
    ended = Shared[list[str]]()  # the ids of the runs that may be removed
    items = PerHost[list[Item]]()


class ActionModule(RunsAction):
    state = CleanState()

    def step_choose(self) -> Result:
        catalog, name = self.catalog(), self.run_name
        if name and catalog.named_or_latest(name).live:
            raise MusterError(f"{name} is live. Stop it first: {next_command('stop', '-e', f'launch_name={name}')}")
        live = {info.run["name"] for info in catalog.runs if info.live}
        ended = [info for info in catalog.runs if info.run["name"] not in live and name in (None, info.run["name"])]
        self.state.ended = [info.run["id"] for info in ended]
        return {}

    def step_measure(self) -> Result:
        reachable = self.host in self.state.runs
        self.state.items[self.host] = self._call()["items"] if reachable else []
        return {}

    def step_ask(self) -> Result:
        self._keep_data_in_use()
        groups: dict[tuple[str, str, bool], list[Item]] = {}
        for host in self.hosts:
            for item in self.state.items[host]:
                groups.setdefault((item["kind"], item["name"], item["removable"]), []).append(item)
        rows = [
            (kind, name, len(items), size(max(item["size"] for item in items)), "remove" if removable else "keep")
            for (kind, name, removable), items in groups.items()
        ]
        self.say(table(("KIND", "NAME", "NODES", "LARGEST", "ACTION"), rows))
        to_remove = {key: items for key, items in groups.items() if key[2]}
        for (_kind, name, _unused), items in to_remove.items():
            if any(item["unfetched"] for item in items):
                fetch = next_command("fetch", "-e", f"launch_name={name}")
                self.warn(f"The newest checkpoint of {name} was never fetched. To keep it: {fetch}")
        if not to_remove:
            self.say("There is nothing to remove.")
        elif not (self.check_mode or self.settings("clean")["clean_confirm"]):
            runs = listed(name for kind, name, __ in to_remove if kind == "run")
            self.confirm(
                f"Remove all that is marked{f', with all outputs of {runs}' if runs else ''}?", "clean_confirm"
            )
        return {}

    def _keep_data_in_use(self) -> None:
        """Nodes may share a copy of launch_data without seeing each other's runs, so one that needs it decides."""
        by_host = self.state.items.all()
        data = [item for items in by_host.values() for item in items if item["kind"] == DATA]
        kept = {item["name"] for item in data if not item["removable"]}
        for item in data:
            item["removable"] = item["name"] not in kept
        for host, items in by_host.items():
            self.state.items[host] = items

    def step_remove(self) -> Result:
        paths = [item["path"] for item in self.state.items[self.host] if item["removable"]]
        if paths and not self.check_mode:
            self._call(only=paths)
        return {"changed": bool(paths)}

    def step_report(self) -> Result:
        sizes = [sum(item["size"] for item in self.state.items[host] if item["removable"]) for host in self.hosts]
        if (freed := list(filter(None, sizes))) and not self.check_mode:
            self.say(f"Removed what was marked on {counted(len(freed), 'node')}: up to {size(max(freed))} on each.")
        return {}

    def _call(self, **more: list[str]) -> Result:
        scope = {"ended": self.state.ended, "unused": self.run_name is None}
        return self.call("run_clean", self.home_args(self.settings("common")) | scope | more)
