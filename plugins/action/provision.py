"""Run the provision role: plan, confirm, create the nodes and wait for SSH."""

from dataclasses import replace

from ..module_utils.common.names import listed
from ..plugin_utils.ansible_ext.action import Result
from ..plugin_utils.ansible_ext.inventory_context import command_line_user
from ..plugin_utils.ansible_ext.next_command import next_command
from ..plugin_utils.inventory.populate import GROUP, LOGIN_VARIABLES, UNAVAILABLE, Variables, login_variables
from ..plugin_utils.inventory.probing import explain, probe_hosts
from ..plugin_utils.inventory.saved_provider import SavedProvider
from ..plugin_utils.providers.base import CloudProvider
from ..plugin_utils.providers.ssh_login import split_ssh_args, write_known_hosts
from ..plugin_utils.providers.waiting import by_state
from ..plugin_utils.provisioning import flow
from ..plugin_utils.provisioning.action import ProvisioningAction
from ..plugin_utils.provisioning.options import read_request

LOGIN_TIMEOUT = 45


class ActionModule(ProvisioningAction):
    FIRST_STEP = "join"

    def step_provision(self) -> Result:
        settings = self.cluster_settings("provision")
        saved = self.load_provider()
        given = [name for name in settings if self.variable(name) is not None]
        login = self.variable("ansible_user") or command_line_user()
        request = read_request(settings, given, saved.provider, str(login) if login else None)
        waiter = self.waiter(settings, "provision_timeout")
        plan = saved.provider.plan_provision(replace(request, has_own_address=self._has_own_address), waiter)
        plan.notes += request.notes
        if self.confirm_plan(plan, settings, "provision_confirm"):
            note = (
                "What was made or started stays, and may cost money. Run this again to continue, or remove it: "
                + next_command("teardown")
            )
            self.say_if_interrupted(note)
            with self.on_failure_say(note):
                flow.apply_plan(plan, waiter)
                waiting = list(plan.nodes)
                waiter.until("SSH", lambda: self._try_logins(waiting, saved))
            lines = [f"Ready: {listed(plan.nodes)}.", *plan.final_notes]
            if saved.is_exported:
                lines.append("This inventory is a saved copy. Sync or export it again before you train.")
            else:
                lines.append(f"Next: {next_command('train')}")
            self.say("\n".join(lines))
        return {"changed": bool(plan.steps)}

    def _has_own_address(self, name: str) -> bool:
        self.add_host(name, GROUP)  # an exported inventory may lack it
        variables = self.host_variables(name) or {}
        from_provider = variables.get(LOGIN_VARIABLES, {}).get("ansible_host")
        return variables.get("ansible_host") not in (None, from_provider)

    def _try_logins(self, waiting: list[str], saved: SavedProvider) -> str:
        """Log in as a play would, remove the hosts that answer from `waiting`, and describe the rest.

        The nodes are listed again on each call, because addresses and host keys appear while they boot.
        """
        provider = saved.provider
        if saved.is_exported:
            hosts = self._list_without_plugin(waiting, provider)
        else:
            self.refresh_inventory()
            hosts = {name: variables for name in waiting if (variables := self.host_variables(name))}
        pending = {name: hosts[name].get(UNAVAILABLE) if name in hosts else "not listed yet" for name in waiting}
        usable = {name: self.templar_for(hosts[name]) for name, reason in pending.items() if not reason}
        answered, errors = probe_hosts(usable, LOGIN_TIMEOUT)
        waiting[:] = [name for name in waiting if name not in answered]
        problems = [by_state({name: reason for name, reason in pending.items() if reason})]
        problems += explain(errors, provider.UNREACHABLE_ADVICE, provider.LOGIN_REFUSED_ADVICE)
        return " ".join(problems).strip()

    def _list_without_plugin(self, names: list[str], provider: CloudProvider) -> dict[str, Variables]:
        """Return the hosts' variables for an exported inventory, which lacks new nodes and may have old addresses."""
        listing = provider.list_cluster()
        known_hosts = write_known_hosts(listing)
        hosts = {}
        for machine in listing.machines:
            if machine.name in names:
                self.add_host(machine.name, GROUP)
                exported = self.host_variables(machine.name) or {}
                self.unset_host_variables(machine.name, exported.get(LOGIN_VARIABLES, {}))
                variables = self.host_variables(machine.name) or {}
                hosts[machine.name] = variables | login_variables(
                    machine,
                    self.templar_for(variables),
                    user=provider.options["user"],
                    ssh_args=split_ssh_args(provider.options["ssh_args"]),
                    known_hosts=known_hosts,
                )
        return hosts
