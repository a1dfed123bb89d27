"""PCIe link widths, of GPUs and adapters alike. Speeds are not judged, since an idle link lowers its own."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ..text.names import listed
from .model import Outcome


class Lanes(NamedTuple):
    part: str
    model: str | None
    width: int


def widest(parts: Iterable[Lanes]) -> dict[Hashable, int]:
    """What each part should have. A slot that is narrow on every node was built so."""
    places: dict[tuple[str, str | None], list[int]] = defaultdict(list)
    models: dict[str | None, int] = defaultdict(int)
    for part, model, width in parts:
        places[part, model].append(width)
        models[model] = max(models[model], width)
    return {place: max(widths) if len(widths) > 1 else models[place[1]] for place, widths in places.items()}


def judge_widths(parts: list[Lanes], best: dict[Hashable, int]) -> Outcome | None:
    narrow = [
        f"{part} has {width} PCIe lanes where others have {best[part, model]}"
        for part, model, width in parts
        if width < best[part, model]
    ]
    if narrow:
        return Outcome("fail", listed(narrow, 4), "Power-cycle the node. If the link stays narrow, have it reseated.")
    return Outcome("pass", f"{listed(sorted({own.width for own in parts}))} PCIe lanes") if parts else None
