"""A result as sentences and tables, and its forms as text. Whatever a trace or a server said stays text in each."""

import csv
import io
import math
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from tracekit.common.terminal import printable
from tracekit.common.units import SECOND

Cell = str | float | None
Tone = Literal["good", "warn", "bad", "plain"]
_STYLES = {"good": "bold green", "warn": "bold yellow", "bad": "bold red", "plain": "bold"}
_PIPE_WIDTH = 120
_UNBROKEN_WIDTH = 20  # wider than any number, so only words are ever wrapped


@dataclass(frozen=True)
class Line:
    """A sentence after a short label, such as a verdict."""

    label: str
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Table:
    """The first column names the row, and its heading the table."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    narrow: "Table | None" = None  # for a terminal in which this one would not fit
    links: Sequence[str | None] = ()  # on a page, where each row's name leads


@dataclass(frozen=True)
class View:
    title: str
    parts: Sequence[Line | Table]


def number(value: Cell) -> str:
    """Three digits or more, and a dash for unknown."""
    if value is None or isinstance(value, str):
        return "-" if value is None else printable(value)
    if isinstance(value, int) or not math.isfinite(value) or abs(value) >= 99.95 or not value:
        return f"{value:,.0f}"
    return f"{value:.{min(2 - math.floor(math.log10(abs(value))), 3)}f}"


def price(value: float | None) -> str:
    """Three digits however small, since a thousand requests can cost a fraction of a cent."""
    return f"{value:.{2 - math.floor(math.log10(value))}f}" if value and value < 1 else number(value)


def percent(share: float | None) -> str:
    """Never rounded to 0% or 100% unless it is."""
    if share is None:
        return "-"
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def moment(seconds: float) -> str:
    """A time in the run, as the charts and --from have it."""
    return f"{seconds:,.1f} s"


def stretch(from_s: float, to_s: float) -> str:
    return f"{from_s:,.1f}-{moment(to_s)}"


def clock_time(unix_ns: int, form: str = "%H:%M:%S") -> str:
    return datetime.fromtimestamp(unix_ns // SECOND, UTC).strftime(form)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_view(view: View) -> None:
    if sys.stdout.isatty():
        _draw(view, Console())
    else:
        print(to_text(view))


def to_text(view: View) -> str:
    text = io.StringIO()
    _draw(view, Console(file=text, width=_PIPE_WIDTH, color_system=None, force_jupyter=False))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _draw(view: View, console: Console) -> None:
    console.print(Text(printable(view.title), "bold"))
    indent = max((len(part.label) for part in view.parts if isinstance(part, Line)), default=0)
    for previous, part in zip([None, *view.parts], view.parts, strict=False):
        if not (isinstance(part, Line) and isinstance(previous, Line)):
            console.print()
        if isinstance(part, Line):
            line = RichTable.grid(Column(min_width=indent, no_wrap=True), Column(overflow="fold"), padding=(0, 2))
            line.add_row(Text(printable(part.label), _STYLES[part.tone]), Text(printable(part.text)))
            console.print(line)
            continue
        needed = console.measure(_rich_table(part), options=console.options.update_width(console.width + 1)).maximum
        table = part.narrow if part.narrow and needed > console.width else part
        for place, piece in enumerate(_pieces(table, console.width)):
            if place:
                console.print()
            console.print(_rich_table(piece))
        if table.caption:
            console.print(Text(printable(table.caption), "dim"))


def _pieces(table: Table, width: int) -> Iterator[Table]:
    """As many columns at a time as fit, each time after the first, so that no number is broken over lines."""
    lines = [table.columns, *table.rows]
    widths = [min(max(cell_len(number(cell)) for cell in cells), _UNBROKEN_WIDTH) for cells in zip(*lines, strict=True)]
    pieces = [[0]]
    for column in range(1, len(widths)):
        if len(pieces[-1]) > 1 and sum(widths[at] + 2 for at in pieces[-1]) + widths[column] > width:
            pieces.append([0])
        pieces[-1].append(column)
    for piece in pieces:
        yield Table([table.columns[at] for at in piece], [[row[at] for at in piece] for row in table.rows])


def _rich_table(table: Table) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for place, heading in enumerate(table.columns):
        drawn.add_column(Text(printable(heading)), justify="right" if place else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(number(cell)) for cell in row))
    return drawn


def to_markdown(view: View) -> str:
    def text(cell: Cell) -> str:
        # Also the colon of a URL and the @ of a name, which GitHub would make into links.
        return re.sub(r"[\\`*_\[\]<>|&~$@]|:(?=/)|(?<=www)\.", r"\\\g<0>", number(cell))

    def row(cells: Sequence[Cell]) -> str:
        return f"| {' | '.join(map(text, cells))} |"

    blocks = [f"### {text(view.title)}"]
    for part in view.parts:
        if isinstance(part, Line):
            blocks.append(f"**{text(part.label)}** {text(part.text)}" if part.label else text(part.text))
        else:
            rule = "|---|" + "---:|" * (len(part.columns) - 1)
            blocks += ["\n".join([row(part.columns), rule, *map(row, part.rows)]), text(part.caption)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def to_csv(table: Table) -> str:
    """Numbers in full. Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def safe(cell: Cell) -> Cell:
        return re.sub(r"^(?=\s*[=+\-@])", "'", printable(cell)) if isinstance(cell, str) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(safe, row) for row in [table.columns, *table.rows])
    return text.getvalue()
