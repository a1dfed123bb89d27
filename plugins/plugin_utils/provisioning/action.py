"""Base class of the provision and teardown actions."""

from ansible.inventory.host import Host

from ...module_utils.common.errors import MusterError
from ..ansible_ext.action import NodeAction
from ..config.settings import Settings
from ..config.typos import check_spelling
from ..inventory.populate import GROUP
from ..providers.request import ProvisionPlan
from ..providers.waiting import Waiter
from . import flow


class ProvisioningAction(NodeAction):
    def cluster_settings(self, role: str) -> Settings:
        """Read a role's variables as a member of `cluster` sees them, even if the group has no hosts.

        The steps run on the controller, but a price cap in group_vars/cluster.yml must still apply.
        """
        manager = self._task.get_variable_manager()
        if group := manager._inventory.groups.get(GROUP):
            member = Host("localhost")
            member.add_group(group)
            self.variables = manager.get_vars(self._task.get_play(), member, self._task)
            self._templar.available_variables = self.variables
        check_spelling(role, self.variables)
        return self.settings(role)

    def waiter(self, settings: Settings, variable: str) -> Waiter:
        if settings[variable] < 1:
            raise MusterError(f"{variable} is in seconds, and must be at least 1.")
        return Waiter(settings[variable], variable, self.say, self.end_if_orphaned)

    def confirm_plan(self, plan: ProvisionPlan, settings: Settings, variable: str) -> bool:
        """Show the plan and return whether to apply it. Raise if the user is asked and declines."""
        flow.show(plan, self.say)
        if plan.steps and not (self._task.check_mode or settings[variable]):
            self.confirm("Do all of this?", variable)
        return not self._task.check_mode
