"""Base class of the provision and teardown actions."""

import contextlib
from collections.abc import Iterator

from ...module_utils.common.errors import MusterError
from ..ansible_ext.inventory_action import InventoryAction
from ..config.settings import Settings
from ..config.typos import check_spelling
from ..inventory import saved_provider
from ..inventory.populate import GROUP
from ..providers.request import ProvisionPlan
from ..providers.waiting import Waiter
from . import flow


class ProvisioningAction(InventoryAction):
    def cluster_settings(self, role: str) -> Settings:
        """Read a role's variables as a member of `cluster` sees them, even if the group has no hosts.

        The steps run on the controller, but a price cap in group_vars/cluster.yml must still apply.
        """
        self.use_variables_of_group(GROUP)
        check_spelling(role, self.variables)
        return self.settings(role)

    def warn(self, text: str) -> None:
        self.warn_at_once(text)  # before the confirmation

    def load_provider(self) -> saved_provider.SavedProvider:
        """Call this on a host of `cluster`, or after `cluster_settings`."""
        return saved_provider.load_provider(self.variable(saved_provider.VARIABLE))

    def waiter(self, settings: Settings, variable: str) -> Waiter:
        if settings[variable] < 1:
            raise MusterError(f"{variable} is in seconds, and must be at least 1.")
        return Waiter(timeout=settings[variable], variable=variable, say=self.say, end_if_orphaned=self.end_if_orphaned)

    def confirm_plan(self, plan: ProvisionPlan, settings: Settings, variable: str) -> bool:
        """Show the plan and return whether to apply it. Raise if the user is asked and declines."""
        flow.show(plan, self.say)
        for warning in plan.warnings:
            self.warn(warning)
        if plan.steps and not (self.check_mode or settings[variable]):
            self.confirm("Do all of this?", variable)
        return not self.check_mode

    def say_if_interrupted(self, note: str) -> None:
        """Say this in advance. After Ctrl-C, Ansible ends the worker and may not print what that still sends."""
        if not self.check_mode:
            self.say(f"If you interrupt this: {note}")

    @contextlib.contextmanager
    def on_failure_say(self, note: str) -> Iterator[None]:
        """Tell the user what may still be billed, whether the provider failed or Muster has a bug."""
        try:
            yield
        except MusterError as error:
            raise MusterError(f"{error}\n{note}") from None
        except Exception:
            self.warn(note)
            raise
