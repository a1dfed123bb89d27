"""Format a text table with aligned columns."""

from collections.abc import Iterable, Sequence

MAX_CELL_WIDTH = 100


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(headings), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cell(value: object) -> str:
    text = "-" if value is None else " ".join(str(value).split())
    return text if len(text) <= MAX_CELL_WIDTH else text[: MAX_CELL_WIDTH - 3] + "..."
