"""Run the provision role: plan, confirm, create the nodes and wait for SSH."""

from ansible import context
from ansible.template import Templar

from ..module_utils.common.errors import MusterError
from ..plugin_utils.ansible_ext.action import Result
from ..plugin_utils.ansible_ext.next_command import next_command
from ..plugin_utils.inventory.populate import UNAVAILABLE
from ..plugin_utils.inventory.probing import explain, probe_hosts
from ..plugin_utils.providers.base import Provider
from ..plugin_utils.providers.waiting import by_state
from ..plugin_utils.provisioning import flow
from ..plugin_utils.provisioning.action import ProvisioningAction
from ..plugin_utils.provisioning.options import read_request
from ..plugin_utils.provisioning.sources import the_rental
from ..plugin_utils.text.names import listed

LOGIN_TIMEOUT = 45


class ActionModule(ProvisioningAction):
    def step_provision(self) -> Result:
        settings, provider = self.cluster_settings("provision"), the_rental()
        given = [name for name in settings if self.variable(name) is not None]
        login = self.variable("ansible_user") or context.CLIARGS.get("remote_user")
        request = read_request(settings, given, provider, login and str(login))
        waiter = self.waiter(settings, "provision_timeout")
        plan = provider.plan_provision(request, waiter)
        plan.notes += request.notes
        if self.confirm_plan(plan, settings, "provision_confirm"):
            try:
                flow.apply_plan(plan, waiter)
                waiting = list(plan.nodes)
                waiter.until("SSH", lambda: self._try_logins(waiting, provider))
            except MusterError as error:
                raise MusterError(
                    f"{error}\nWhat was made or started stays, and may cost money. Run this again to go on from "
                    f"here, or remove it: {next_command('teardown')}"
                ) from None
            self.say("\n".join([f"Ready: {listed(plan.nodes)}.", *plan.final_notes, f"Next: {next_command('train')}"]))
        return {"changed": bool(plan.steps)}

    def _try_logins(self, waiting: list[str], provider: Provider) -> str:
        """Log in as a play will, and strike those that answer from `waiting`. Returns what keeps the others."""
        # This process's own copy of the inventory. Addresses and host keys come one by one while nodes boot.
        manager = self._task.get_variable_manager()
        manager._inventory.refresh_inventory()
        hosts = manager._inventory.hosts
        known = {name: manager.get_vars(self._task.get_play(), hosts[name]) for name in waiting if name in hosts}
        usable = {name: Templar(self._loader, own) for name, own in known.items() if not own.get(UNAVAILABLE)}
        answered, errors = probe_hosts(usable, LOGIN_TIMEOUT)
        waiting[:] = [name for name in waiting if name not in answered]
        absent = {
            name: known.get(name, {}).get(UNAVAILABLE, "not listed yet") for name in waiting if name not in usable
        }
        return " ".join(
            filter(
                None, [by_state(absent), *explain(errors, provider.UNREACHABLE_ADVICE, provider.LOGIN_REFUSED_ADVICE)]
            )
        )
