"""What the provision and teardown actions share."""

from ansible.inventory.host import Host

from ...module_utils.common.errors import MusterError
from ..ansible_ext.action import NodeAction
from ..config.settings import Settings
from ..config.typos import check_spelling
from ..inventory.populate import GROUP
from ..providers.request import ProvisionPlan
from ..providers.waiting import Waiter
from . import flow


class RentalAction(NodeAction):
    def cluster_settings(self, role: str) -> Settings:
        """These steps run on the controller, yet a cap in group_vars/cluster.yml must count, with nodes or without."""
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

    def agree(self, plan: ProvisionPlan, settings: Settings, variable: str) -> bool:
        """Show the plan, and say whether to go on. Raises if the user was asked and did not say yes."""
        flow.show(plan, self.say)
        if plan.steps and not (self._task.check_mode or settings[variable]):
            self.confirm("Do all of this?", variable)
        return not self._task.check_mode
