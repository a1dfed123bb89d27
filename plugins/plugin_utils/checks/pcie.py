"""Compare PCIe link widths of GPUs and adapters. Link speed is ignored, because idle links reduce it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ...module_utils.preflight.model import Outcome, Verdict
from ..text.names import listed


class PcieLink(NamedTuple):
    part: str
    model: str | None
    width: int


def widest(parts: Iterable[PcieLink]) -> dict[Hashable, int]:
    """Return the expected width of each part. A slot that is narrow on every node is narrow by design."""
    slots: dict[tuple[str, str | None], list[int]] = defaultdict(list)
    models: dict[str | None, int] = defaultdict(int)
    for part, model, width in parts:
        slots[part, model].append(width)
        models[model] = max(models[model], width)
    return {slot: max(widths) if len(widths) > 1 else models[slot[1]] for slot, widths in slots.items()}


def check_widths(parts: list[PcieLink], best: dict[Hashable, int]) -> Outcome | None:
    narrow = [
        f"{part} has {width} PCIe lanes where others have {best[part, model]}"
        for part, model, width in parts
        if width < best[part, model]
    ]
    if narrow:
        return Outcome(
            Verdict.FAIL, listed(narrow, 4), "Power-cycle the node. If the link stays narrow, have it reseated."
        )
    return Outcome(Verdict.PASS, f"{listed(sorted({lanes.width for lanes in parts}))} PCIe lanes") if parts else None
