"""Plain-text tables, paragraphs and units for terminals.

Tables and paragraphs escape unprintable characters, so text from a model cannot control the terminal, and they are laid
out for the terminal's width.
"""

import shutil
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nnrt.errors import escape_unprintable

_DEFAULT_WIDTH = 120
_MIN_WIDTH = 40
_MIN_COLUMN_WIDTH = 8
_GAP = "  "
_ELLIPSIS = "..."


class Column(NamedTuple):
    title: str = ""
    is_numeric: bool = False
    """Numeric columns are right-aligned."""
    min_width: int | None = None
    """The width to which cells may be truncated before the table wraps. None means that they are never truncated."""
    keeps_suffix: bool = False
    """Truncate the start of a cell, because the end of a hierarchical name is its most specific part."""


def get_terminal_width() -> int:
    """Return COLUMNS if it is set, else the width of standard output, else 120."""
    return max(shutil.get_terminal_size((_DEFAULT_WIDTH, 0)).columns, _MIN_WIDTH)


def format_table(columns: Sequence[Column], rows: Iterable[Sequence[object]], wrap_index: int | None = None) -> str:
    """Return `rows` as aligned text, below a header unless no column has a title."""
    header, *lines = format_rows(columns, rows, wrap_index)
    return "\n".join([header, *lines] if header else lines)


def format_rows(
    columns: Sequence[Column], rows: Iterable[Sequence[object]], wrap_index: int | None = None, indent: str = ""
) -> list[str]:
    """Return the text of the header, then of each of `rows`.

    If the columns do not fit at their minimum widths, those from `wrap_index` onward move to a continuation line.
    """
    cells = [[column.title for column in columns], *([escape_unprintable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(measure_width, column_cells)) for column_cells in zip(*cells, strict=True)]
    available_width = get_terminal_width() - len(indent)
    if not _shrink_columns(widths, [column.min_width for column in columns], available_width):
        if wrap_index is not None:
            first_lines = format_rows(columns[:wrap_index], (row[:wrap_index] for row in cells[1:]), None, indent)
            # Start below the first text column, so that the numeric columns on its left stay easy to scan.
            text_index = next(index for index, column in enumerate(columns) if not column.is_numeric)
            indent += " " * (sum(widths[:text_index]) + len(_GAP) * text_index) + _GAP
            continuations = format_rows(columns[wrap_index:], (row[wrap_index:] for row in cells[1:]), None, indent)
            return [f"{first}\n{second}".rstrip() for first, second in zip(first_lines, continuations, strict=True)]
        _shrink_columns(widths, [column.min_width and _MIN_COLUMN_WIDTH for column in columns], available_width)
    return [(indent + _GAP.join(map(_format_cell, row, columns, widths, strict=True))).rstrip() for row in cells]


def _shrink_columns(widths: list[int], min_widths: Sequence[int | None], available_width: int) -> bool:
    """Reduce `widths` in place, widest first, and return whether they fit in `available_width`."""
    widths[:] = [
        min(width, available_width) if minimum else width for width, minimum in zip(widths, min_widths, strict=True)
    ]
    for _ in range(sum(widths) + len(_GAP) * (len(widths) - 1) - available_width):
        shrinkable = [index for index, minimum in enumerate(min_widths) if minimum and widths[index] > minimum]
        if not shrinkable:
            return False
        widths[max(reversed(shrinkable), key=widths.__getitem__)] -= 1
    return True


def _format_cell(text: str, column: Column, width: int) -> str:
    text = truncate_text(text, width, keep_suffix=column.keeps_suffix)
    padding = " " * (width - measure_width(text))
    return padding + text if column.is_numeric else text + padding


def measure_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies. East Asian wide characters occupy two."""
    return len(text) + (0 if text.isascii() else sum(unicodedata.east_asian_width(char) in "WF" for char in text))


def truncate_text(text: str, width: int, *, keep_suffix: bool = False) -> str:
    """Return `text`, with an ellipsis for its end, or for its start if `keep_suffix`, if it exceeds `width`."""
    if measure_width(text) <= width:
        return text
    text = text[-width:] if keep_suffix else text[:width]
    while text and measure_width(text) > width - len(_ELLIPSIS):
        text = text[1:] if keep_suffix else text[:-1]
    return _ELLIPSIS + text if keep_suffix else text + _ELLIPSIS


def wrap_lines(*lines: str, indent: str = "") -> str:
    """Wrap each non-empty line at the terminal's width, with a hanging indent."""
    width, wrapped_lines = get_terminal_width(), []
    for line in map(escape_unprintable, filter(None, lines)):
        # textwrap counts characters, so leave space for the second column of each wide one.
        max_length = max(width - (measure_width(line) - len(line)), width // 2)
        wrapper = textwrap.TextWrapper(max_length, indent, indent + _GAP, break_on_hyphens=False)
        wrapped_lines += wrapper.wrap(line)
    return "\n".join(wrapped_lines)


def join_paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def format_count(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.2f} {unit}"


def format_bytes(byte_count: int) -> str:
    exponent = min(max(byte_count.bit_length() - 1, 0) // 10, 3)
    return f"{byte_count / 1024**exponent:.4g} {('B', 'KiB', 'MiB', 'GiB')[exponent]}"
