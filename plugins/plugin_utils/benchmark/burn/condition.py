"""Judge what the driver recorded under load: memory errors, Xids and throttling."""

from collections.abc import Iterator

from ....module_utils.benchmark.burn_sensors import POWER_CAP, SensorReport
from ....module_utils.common.names import counted
from ....module_utils.common.units import figure
from ....module_utils.preflight.model import Verdict
from ....module_utils.probe.deep.facts import KernelEvent, Vitals, Xid
from ...checks import xids
from ...checks.kernel_log import GPU_FAULTS
from .devices import BurnedDevice, BurnedNode
from .model import REPLACE, Observation

REPORT = "The GPU is still usable. Send the provider report.html."
COOLING = "Send the provider report.html, and have the node's cooling and power checked."
HARDWARE_PROTECTION = 0x40 | 0x80  # NVML's bits for the hardware's thermal slowdown and the power brake
CLEAN_UP_XID = 45  # logged when a worker is killed


def errors(node: BurnedNode) -> Iterator[Observation]:
    if not (sensors := node.sensors):
        return
    # A switch's errors, and the driver's, belong to no one GPU. They go to the one whose worker did not finish, if any.
    suspect = min(node.devices, key=lambda device: bool(device.output.last("done")))
    if error := sensors["driver_error"]:
        yield Observation(
            suspect, Verdict.FAIL, f'is on a node whose driver failed: "{error}"', REPLACE, sensors["ended"]
        )
    for xid in sensors["xids"]:
        if xid["switch"]:
            verdict = Verdict.FAIL if "Fatal" in xid["line"] else Verdict.WARN
            evidence = f'is on a node whose NVSwitch logged "{xid["line"]}"'
            yield Observation(suspect, verdict, evidence, _advice(verdict), _time_of(xid, sensors))
    for device in node.devices:
        found = [*_memory_errors(device, sensors), *_xids(device, sensors), *_kernel_events(device, sensors)]
        yield from found or [_no_errors(device, sensors)]


def growth(device: BurnedDevice, count: str) -> int | None:
    """How much a count of `Vitals` rose during the burn-in."""
    before, after = _vitals(device)
    values = [each.get(count) if each else None for each in (before, after)]
    return max(values[1] - values[0], 0) if isinstance(values[0], int) and isinstance(values[1], int) else None


def _vitals(device: BurnedDevice) -> tuple[Vitals | None, Vitals | None]:
    return (device.readings["before"], device.readings["after"]) if device.readings else (None, None)


def _memory_errors(device: BurnedDevice, sensors: SensorReport) -> Iterator[Observation]:
    def observed(verdict: Verdict, what: str) -> Observation:
        return Observation(device, verdict, f"{what} during the burn-in", _advice(verdict), sensors["ended"], "read")

    before, after = _vitals(device)
    if before and not after and not sensors["driver_error"]:
        yield observed(Verdict.FAIL, "disappeared from the driver's list")
    if count := growth(device, "ecc_uncorrected"):
        yield observed(Verdict.FAIL, f"had {counted(count, 'uncorrected ECC error')}")
    if count := growth(device, "ecc_corrected"):
        yield observed(Verdict.WARN, f"had {counted(count, 'corrected ECC error')}")
    if any(growth(device, flag) for flag in ("remap_pending", "remap_failed", "retirement_pending")):
        yield observed(Verdict.FAIL, "found bad memory that it must remap")


def _xids(device: BurnedDevice, sensors: SensorReport) -> Iterator[Observation]:
    """In a container the log also has other tenants' GPUs, so only this GPU's address counts."""
    for xid in sensors["xids"]:
        if not xid["switch"] and f"{xid['slot']}.0" == device.pci and xid["code"] != CLEAN_UP_XID:
            is_mild = xid["code"] in (*xids.LINK_ERRORS, xids.RECOVERY_ACTION) and xids.MILD.search(xid["line"])
            remedy = xids.CLASSES[xids.TABLE.get(xid["code"], "watch")]
            # Health ignores the Xids that a faulty program causes. Here the program is known, so they count.
            verdict = Verdict.FAIL if remedy.verdict == Verdict.FAIL and not is_mild else Verdict.WARN
            advice = REPLACE if verdict == Verdict.FAIL else xids.CLASSES["watch"].advice
            yield Observation(device, verdict, f'logged "{xid["line"]}"', advice, _time_of(xid, sensors))


def _kernel_events(device: BurnedDevice, sensors: SensorReport) -> Iterator[Observation]:
    for event in sensors["kernel_events"]:
        if (fault := GPU_FAULTS.get(event["kind"])) and f"{event['slot']}.0" == device.pci:
            evidence = f'{fault.what}: "{event["line"]}"'
            yield Observation(device, fault.verdict, evidence, _advice(fault.verdict), _time_of(event, sensors))


def _no_errors(device: BurnedDevice, sensors: SensorReport) -> Observation:
    before, after = _vitals(device)
    if reason := sensors["unreadable"].get("xids"):
        advice = xids.unreadable_log(reason).advice
        return Observation(
            device, Verdict.UNKNOWN, f"may have errors in the kernel log, which is closed: {reason}", advice
        )
    has_counts = growth(device, "ecc_uncorrected") is not None
    # Every model with a data sheet here has ECC. Desktop cards have none.
    if not (before and after) or "basics" in sensors["unreadable"] or (device.sheet and not has_counts):
        advice = "Compare with the output of `nvidia-smi -q` or `amd-smi metric` on the node."
        return Observation(device, Verdict.UNKNOWN, "has error counts that could not be read", advice)
    ecc = "had no new ECC error" if has_counts else "has no ECC"
    return Observation(device, Verdict.PASS, f"{ecc}, and logged no error")


def throttling(node: BurnedNode) -> Iterator[Observation]:
    for device in node.devices:
        if not (load := device.readings and device.readings["load"]) or load["throttles"] is None:
            continue
        heat = f" at up to {figure(load['max_temperature_c'])} C" if load["max_temperature_c"] else ""
        if throttle := next((each for each in load["throttles"] if each["bit"] != POWER_CAP), None):
            verdict = Verdict.FAIL if throttle["bit"] & HARDWARE_PROTECTION else Verdict.WARN
            evidence = (
                f"was throttled ({throttle['reason']}) in {throttle['samples']} of {load['samples']} samples{heat}"
            )
            yield Observation(device, verdict, evidence, COOLING, throttle["first"], "first seen")
        else:
            yield Observation(device, Verdict.PASS, f"ran{heat}, with no throttling but its power cap")


def _advice(verdict: Verdict) -> str:
    return REPLACE if verdict == Verdict.FAIL else REPORT


def _time_of(entry: Xid | KernelEvent, sensors: SensorReport) -> float:
    return sensors["ended"] - (entry["age"] or 0)
