"""The interface of a backend on the controller. The node's half is `module_utils/runs/backends`."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ....module_utils.common.run_model import BackendSpec, NodeStatus
from ...ansible_ext.action import NodeAction
from ..job import Job
from ..model import NodeAssignment, Plan, PlannedLaunch, ProbedHost


class Backend(ABC):
    """The class methods plan a job. The instance in the plan then holds where and how that job runs."""

    name: ClassVar[str]  # a choice of launch_backend, and a folder in roles/launch/templates
    scripts: ClassVar[tuple[str, ...]] = ()  # more templates of that folder; the controller keeps a copy of each

    @classmethod
    @abstractmethod
    def node_name(cls, host: str) -> str:
        """The name of the host's folder in the run's folder."""

    @classmethod
    @abstractmethod
    def hosts_needed(cls, job: Job, hosts: list[str]) -> int | None:
        """How many of the play's hosts take part, or None for all. Refuses a play that the backend cannot use."""

    @classmethod
    @abstractmethod
    def plan(cls, name: str, hosts: dict[str, ProbedHost]) -> PlannedLaunch: ...

    @abstractmethod
    def describe(self, plan: Plan) -> str:
        """Where the job runs, for the end of the plan's summary line."""

    @abstractmethod
    def template_values(self, assignment: NodeAssignment) -> dict[str, Any]:
        """Values for the templates, laid over the common ones."""

    @abstractmethod
    def spec(self, assignment: NodeAssignment) -> BackendSpec: ...

    @abstractmethod
    def follow(self, action: NodeAction, plan: Plan, folder: str, detach: bool) -> NodeStatus | None:
        """Show the job's output. Returns the last status, or None if the host can no longer be reached."""
