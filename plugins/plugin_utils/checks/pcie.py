"""Compare PCIe link widths of GPUs and adapters. Link speed is ignored, because idle links reduce it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ...module_utils.common.names import listed
from ...module_utils.preflight.model import Outcome, Verdict


class PcieLink(NamedTuple):
    part: str
    model: str | None
    width: int


class ExpectedWidth(NamedTuple):
    lanes: int
    of_peers: bool  # false if no other node has this part, so that it is compared with the node's other parts


ExpectedWidths = dict[Hashable, ExpectedWidth]


def widest(parts: Iterable[PcieLink]) -> ExpectedWidths:
    """Return the expected width of each part. A slot that is narrow on every node is narrow by design."""
    slots: dict[tuple[str, str | None], list[int]] = defaultdict(list)
    models: dict[str | None, int] = defaultdict(int)
    for part, model, width in parts:
        slots[part, model].append(width)
        models[model] = max(models[model], width)
    return {
        slot: ExpectedWidth(max(widths), True) if len(widths) > 1 else ExpectedWidth(models[slot[1]], False)
        for slot, widths in slots.items()
    }


def check_widths(parts: list[PcieLink], best: ExpectedWidths) -> Outcome | None:
    if narrow := [(link, best[link[:2]]) for link in parts if link.width < best[link[:2]].lanes]:
        detail = listed(
            (f"{link.part} has {link.width} PCIe lanes where others have {n.lanes}" for link, n in narrow), 4
        )
        advice = "Power-cycle the node. If the link stays narrow, have it reseated."
        if any(expected.of_peers for __, expected in narrow):
            return Outcome(Verdict.FAIL, detail, advice)
        return Outcome(Verdict.WARN, detail, f"In a desktop, that slot may be built so. Otherwise: {advice}")
    return Outcome(Verdict.PASS, f"{listed(sorted({lanes.width for lanes in parts}))} PCIe lanes") if parts else None
