"""Format a text table with aligned columns."""

from collections.abc import Iterable, Sequence

MAX_CELL_WIDTH = 100


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], max_width: int | None = MAX_CELL_WIDTH) -> str:
    cells = [list(headings), *([_cell(value, max_width) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cell(value: object, max_width: int | None) -> str:
    text = "-" if value is None else " ".join(str(value).split())
    return text if max_width is None or len(text) <= max_width else text[: max_width - 3] + "..."
