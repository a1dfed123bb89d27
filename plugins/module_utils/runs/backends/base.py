"""The interface of a backend on a node. The controller's half is `plugin_utils/launch/backends`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path

from ...common.run_model import NodeState, NodeStatus, SupervisorSpec


class NodeBackend(ABC):
    """`folder` is the run's folder for the host that the controller talks to."""

    @abstractmethod
    def start(self, library: Path, folder: Path, spec: SupervisorSpec) -> None:
        """Start or submit a job whose files are in place."""

    @abstractmethod
    def status(self, folder: Path, node_state: NodeState, fresh: bool) -> NodeStatus:
        """With `fresh`, use no cached answer."""

    @abstractmethod
    def stop(self, folder: Path, status: NodeStatus) -> None:
        """Ask the job to stop, without waiting. It is called again until the job has ended."""

    @abstractmethod
    def poll_interval(self, waited: float) -> float:
        """The seconds between two reads of the status, after waiting so long."""

    @abstractmethod
    def wait_for_result(self, folder: Path, timeout: float) -> None:
        """Once the supervisors have ended, wait until the status is final."""
