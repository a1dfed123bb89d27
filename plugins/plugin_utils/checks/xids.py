"""Classify the NVIDIA driver's Xid errors by the repair that each needs."""

import re
from typing import NamedTuple

from ...module_utils.common.names import listed
from ...module_utils.common.units import duration
from ...module_utils.preflight.model import CheckedNode, Cluster, Outcome, Verdict
from ...module_utils.probe.deep.facts import Xid


class Remedy(NamedTuple):
    verdict: Verdict
    advice: str | None


# Worst first. The names are public: users give them in health_xids.
CLASSES = {
    "replace": Remedy(
        Verdict.FAIL, "Send the provider the output of nvidia-bug-report.sh, and have the node replaced."
    ),
    "reboot": Remedy(Verdict.FAIL, "Reboot the node. If the Xid returns, have the node replaced."),
    "reset": Remedy(
        Verdict.FAIL, "Reset the GPU with `nvidia-smi -r`, or reboot. If the Xid returns, have it replaced."
    ),
    "watch": Remedy(Verdict.WARN, "The GPU is still usable. If the Xid keeps coming, report it to the provider."),
    "ignore": Remedy(Verdict.PASS, None),
}
LINK_ERRORS = range(144, 151)
RECOVERY_ACTION = 154
CODES = {
    "replace": (54,),
    "reboot": (79, 151, 168),
    "reset": (46, 48, 62, 64, 74, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158, *LINK_ERRORS, RECOVERY_ACTION),
    "ignore": (13, 31, 43, 45),  # application errors, and the clean-up after them
}
TABLE = {code: name for name, codes in CODES.items() for code in codes}
MILD = re.compile(r"\bNon-?fatal\b| to 0x0 ", re.IGNORECASE)


def xids(node: CheckedNode, cluster: Cluster) -> Outcome | None:
    if not (gpus := node.deep["gpus"]) or node.facts["gpus"]["vendor"] == "amd":
        return None
    if reason := gpus["errors"].get("xids"):
        return unreadable_log(reason)
    order = list(CLASSES)
    classified = sorted(((_class(xid, node), xid) for xid in gpus["xids"]), key=lambda pair: order.index(pair[0]))
    if not (serious := [(name, xid) for name, xid in classified if name != "ignore"]):
        codes = listed(sorted({xid["code"] for __, xid in classified}))
        return Outcome(Verdict.PASS, f"only harmless or old Xids: {codes}" if codes else "no Xid in the kernel log")
    gpu_by_slot = {gpu["slot"]: f"GPU {gpu['index']}" for gpu in gpus["vitals"]}
    descriptions = dict.fromkeys(
        f"{'SXid' if xid['switch'] else 'Xid'} {xid['code']} on {gpu_by_slot.get(xid['slot'], xid['slot'])}"
        for __, xid in serious
    )
    name, first = serious[0]
    when = "" if first["age"] is None else f", {duration(first['age'])} ago"
    return Outcome(CLASSES[name].verdict, f'{listed(descriptions, 4)}: "{first["line"]}"{when}', CLASSES[name].advice)


def unreadable_log(reason: str) -> Outcome:
    advice = "Run with --become, or add the login to the group adm or systemd-journal."
    return Outcome(Verdict.UNKNOWN, f"the kernel log cannot be read: {reason}", advice)


def _class(xid: Xid, node: CheckedNode) -> str:
    if xid["switch"]:
        name = "reboot" if "Fatal" in xid["line"] else "watch"
    elif not (name := node.health_data.options.xids.get(xid["code"], "")):
        mild = xid["code"] in (*LINK_ERRORS, RECOVERY_ACTION) and MILD.search(xid["line"])
        name = "watch" if mild else TABLE.get(xid["code"], "watch")
    # A GPU reset is not logged, so an old Xid may already be fixed. A reboot would have cleared the log.
    if (xid["age"] or 0) > node.expected["gpu_xid"]:
        return {"reset": "watch", "watch": "ignore"}.get(name, name)
    return name
