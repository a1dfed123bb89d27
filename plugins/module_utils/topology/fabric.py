"""Decide which RDMA ports a node's NCCL uses: by the user's variables, else the site's settings, else the rails."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from ..common.names import listed
from ..probe.facts import Facts, Port
from .nccl_settings import JOB, Settings, describe, matches
from .rails import EFA, DetectedFabric, Rail, all_ports, detect_fabrics, is_active, port_name

SOCKETS = {"NCCL_NET": "Socket"}  # NCCL_IB_DISABLE would not stop a plugin
CLOSED = "has no device file that this login can open"


@dataclass(frozen=True)
class FabricChoice:
    detected: DetectedFabric
    rails: list[Rail]  # the ports that the checks look at, with the faulty ones
    ports: list[str]  # those that the job uses
    reason: str  # why those
    left_out: dict[str, str]  # the reason for each other port
    environment: dict[str, str] = field(default_factory=dict)
    is_off: bool = False  # a setting asks for TCP
    is_detected: bool = False  # neither the user nor the site names ports
    is_certain: bool = True  # the ports are meant for the job, so falling back to TCP would be a fault
    warning: str | None = None
    advice: str | None = None

    @property
    def openable_rails(self) -> list[Rail]:
        return [rail for rail in self.rails if self.left_out.get(port_name(rail.port)) != CLOSED]

    @property
    def is_left_to_nccl(self) -> bool:
        return self.is_detected and not self.environment.get("NCCL_IB_HCA", "").startswith("=")

    @property
    def kind(self) -> str | None:
        names = {port_name(rail.port) for rail in self.rails}
        return next((port.kind for port in self.detected.ports if port.name in names), None)


def choose_fabrics(
    facts: dict[str, Facts], ib_devices: dict[str, list[str] | None], settings: dict[str, Settings]
) -> dict[str, FabricChoice]:
    detected = detect_fabrics(facts)
    choices = {name: _choose(facts[name], detected[name], ib_devices[name], settings[name]) for name in facts}
    # A container sees all of its host's adapters in sysfs, and is given the device files of some.
    usable = {name: choice.openable_rails for name, choice in choices.items() if choice.rails}
    counts = Counter(map(len, usable.values()))
    usual = max(counts, key=lambda count: (counts[count], count), default=0)
    # A node with another number keeps all of its rails, so that the checks name the files.
    return choices | {
        name: replace(choices[name], rails=rails) for name, rails in usable.items() if 0 < len(rails) == usual
    }


def without_rdma(choice: FabricChoice, reason: str) -> FabricChoice:
    left_out = {port.name: reason for port in choice.detected.ports}
    return FabricChoice(choice.detected, [], [], reason, left_out, SOCKETS, is_off=True)


def _choose(facts: Facts, detected: DetectedFabric, ib_devices: list[str] | None, settings: Settings) -> FabricChoice:
    ours = _our_choice(facts, detected)
    off, pattern = _turned_off_by(settings, ours), "NCCL_IB_HCA" in settings and ours.kind != EFA
    if off and settings[off]["source"] == JOB:
        return replace(without_rdma(ours, f"RDMA is off by {describe(settings, off)}"), environment={})
    if ib_devices == []:
        return without_rdma(ours, "RDMA is off, since ib_devices is empty")
    if pattern and settings["NCCL_IB_HCA"]["source"] == JOB:
        return _matching_ports(facts, ours, settings)
    if ib_devices:
        return _named_ports(facts, ours, ib_devices)
    if off:
        choice = replace(without_rdma(ours, f"RDMA is off by {describe(settings, off)}"), environment={})
        if ours.ports and ours.is_certain:
            warning = f"{choice.reason}, so the job does not use {listed(ours.ports, 3)}"
            return replace(choice, warning=warning, advice="If that is not meant, remove the setting there.")
        return choice
    if pattern:
        return _matching_ports(facts, ours, settings)
    if "NCCL_NET" in settings and settings["NCCL_NET"]["value"].lower() != "ib" and ours.kind != EFA:
        return replace(ours, environment={}, reason=f"the plugin chooses, by {describe(settings, 'NCCL_NET')}")
    return ours


def _turned_off_by(settings: Settings, ours: FabricChoice) -> str | None:
    values = {name: setting["value"].lower() for name, setting in settings.items()}
    if values.get("NCCL_NET") == "socket":
        return "NCCL_NET"
    return "NCCL_IB_DISABLE" if values.get("NCCL_IB_DISABLE", "0") != "0" and ours.kind != EFA else None


def _our_choice(facts: Facts, detected: DetectedFabric) -> FabricChoice:
    taken = {port.name for port in (*detected.taken, *detected.rivals)}
    left_out = {name: reason for name, reason in detected.left_out.items() if name not in taken}
    choice = replace(_with_rails(facts, detected, taken, left_out, ""), is_detected=True)
    useless = [port.name for port in detected.ports if port.node_local]
    unpinned = {"NCCL_IB_HCA": f"^={','.join(useless)}"} if useless else {}
    if not choice.ports:
        return replace(choice, environment=unpinned)
    if choice.kind == EFA:
        return replace(choice, reason="EFA, whose devices the plugin aws-ofi-nccl chooses")
    if detected.doubt:
        return replace(
            choice,
            reason=f"left to NCCL, since {detected.doubt}",
            environment=unpinned,
            is_certain=bool(detected.rivals),
            # The check roce_address reports ports without an address.
            warning=f"NCCL chooses among the ports, since {detected.doubt}" if detected.rivals else None,
            advice="To choose yourself, set ib_devices.",
        )
    pinned = {"NCCL_IB_HCA": f"={','.join(choice.ports)}"}  # without =, mlx5_1 also matches mlx5_10
    rate = f" of {detected.best_gbps:g} Gb/s" if detected.best_gbps else ""
    if all(port.management for port in detected.taken):
        has_rivals = any(port.active and not port.node_local and port.name not in taken for port in detected.ports)
        reason = f"the management network's {choice.kind}{rate}; NCCL may use it or TCP"
        return replace(choice, reason=reason, environment=pinned if has_rivals else unpinned, is_certain=False)
    near = ", beside the GPUs" if all(port.gpu_switch for port in detected.taken) else ""
    return replace(choice, reason=f"the fastest ports: {choice.kind}{rate}{near}", environment=pinned)


def _with_rails(
    facts: Facts, detected: DetectedFabric, names: set[str], left_out: dict[str, str], reason: str
) -> FabricChoice:
    """Make the named ports the rails. The job uses those of them that work on this node."""
    closed = {device["name"] for device in facts["rdma"]["devices"] if device["device_file_usable"] is False}
    rails = [_rail(port, detected) for port in all_ports(facts) if port_name(port) in names]
    for port in (rail.port for rail in rails):
        if port["device"] in closed:
            left_out[port_name(port)] = CLOSED
        elif not is_active(port):
            left_out[port_name(port)] = "is not active on this node"
    ports = [port_name(rail.port) for rail in rails if port_name(rail.port) not in left_out]
    return FabricChoice(detected, rails, ports, reason, left_out)


def _rail(port: Port, detected: DetectedFabric) -> Rail:
    """A port that the user or the site chose outside the detected fabric has no expected rate."""
    return Rail(port, None if port_name(port) in detected.left_out else detected.best_gbps)


def _named_ports(facts: Facts, ours: FabricChoice, entries: list[str]) -> FabricChoice:
    """Follow `ib_devices`. A device without a port number means its active ports, or else port 1."""
    active = defaultdict(list)
    for port in filter(is_active, all_ports(facts)):
        active[port["device"]].append(port_name(port))
    named = (name for entry in entries for name in ([entry] if ":" in entry else active[entry] or [f"{entry}:1"]))
    names = list(dict.fromkeys(named))
    rails = [_rail(port, ours.detected) for port in all_ports(facts) if port_name(port) in names]
    left_out = {port.name: "is not in ib_devices" for port in ours.detected.ports if port.name not in names}
    environment = {"NCCL_IB_HCA": f"={','.join(names)}"}
    return FabricChoice(ours.detected, rails, names, "named in ib_devices", left_out, environment)


def _matching_ports(facts: Facts, ours: FabricChoice, settings: Settings) -> FabricChoice:
    """Follow the NCCL_IB_HCA of the job or the site. A spare port that it happens to match is no fault."""
    detected, setting = ours.detected, describe(settings, "NCCL_IB_HCA")
    pattern = settings["NCCL_IB_HCA"]["value"]
    matched = {port_name(port) for port in all_ports(facts) if matches(pattern, port["device"], port["number"])}
    names = matched & {port.name for port in detected.ports if port.active or port.name not in detected.left_out}
    left_out = {
        port.name: detected.left_out[port.name] if port.name in matched else f"is not matched by {setting}"
        for port in detected.ports
        if port.name not in names
    }
    choice = _with_rails(facts, detected, names, left_out, f"matched by {setting}")
    choice = replace(choice, is_certain=any(not port.management for port in detected.ports if port.name in names))
    advice = "Correct that setting" + ("." if settings["NCCL_IB_HCA"]["source"] == JOB else ", or set ib_devices.")
    if local := [port.name for port in detected.ports if port.node_local and port.name in choice.ports]:
        warning = f"{setting} matches {listed(local, 4)}, which cannot reach other nodes, so NCCL may hang"
        return replace(choice, warning=warning, advice=advice)
    if ours.ports and ours.is_certain and not set(ours.ports) & set(choice.ports):
        warning = f"{setting} matches none of the fastest ports, {listed(ours.ports, 3)}"
        return replace(choice, warning=warning, advice=advice)
    # Leaving out some ports may be meant, but not together with an entry that matches nothing, such as one in quotes.
    exact, ports = "=" if pattern.lstrip("^").startswith("=") else "", all_ports(facts)
    entries = filter(None, pattern.lstrip("^=").split(","))
    unmatched = [entry for entry in entries if not any(matches(exact + entry, port["device"]) for port in ports)]
    if unmatched and (missed := [name for name in ours.ports if name not in matched]):
        warning = f"{setting} leaves out {listed(missed, 3)}, and no device matches {listed(unmatched, 3)}"
        return replace(choice, warning=warning, advice=advice)
    return choice
