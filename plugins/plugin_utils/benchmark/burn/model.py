"""Define what a check of the burn-in says about a device."""

from dataclasses import dataclass

from ....module_utils.preflight.model import Verdict
from .devices import BurnedDevice

REPLACE = "Do not train on this node. Send the provider report.html, and have the node replaced."
RUN_AGAIN = "Fix that, and run the burn-in again."


@dataclass(frozen=True)
class Observation:
    device: BurnedDevice
    verdict: Verdict
    evidence: str  # a phrase that follows the device's name
    advice: str | None = None
    time: float | None = None  # by the node's clock
    time_label: str = "seen"  # what happened at that time
