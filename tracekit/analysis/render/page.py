"""One HTML file that opens offline: a view, then charts."""

import html
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import orjson

from tracekit.analysis.render.view import Line, Table, View, number
from tracekit.common.outputs import StrPath, claim, whole_file
from tracekit.common.terminal import printable

COLORS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#dc2626", "#0891b2", "#ca8a04", "#64748b")
TIME_CHART = "time"  # as a figure's `meta`: all such charts of a page zoom together
_WORDS = 30  # characters; a column with a longer cell holds sentences, which wrap
_MARKER = '<!doctype html>\n<meta name="generator" content="tracekit">\n'
_NO_NETWORK = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
_AXIS = {
    "exponentformat": "none",
    "separatethousands": True,
    "gridcolor": "#eef1f5",
    "zerolinecolor": "#cbd5e1",
    "automargin": True,
    "title": {"standoff": 8},
}
_TEMPLATE = {
    "layout": {
        "colorway": COLORS,
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#334155"},
        "height": 300,
        "margin": {"l": 56, "r": 16, "t": 28, "b": 40},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "font": {"size": 11}},
        "hoverlabel": {"namelength": -1},
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
}


@dataclass(frozen=True)
class Chart:
    title: str
    figure: dict[str, Any]  # plotly's `data` and `layout`; numpy arrays and polars series will do for lists
    caption: str = ""
    wide: bool = False


def label(text: object) -> str:
    """Text from a trace or a server, for use inside a figure, where plotly would read tags in it."""
    return html.escape(printable(text), quote=False).replace("%{", "%&#123;")


def series(name: str, x: object, y: object, **style: object) -> dict[str, Any]:
    """A line, unless `style` has another plotly `mode` or `type`."""
    return {"type": "scatter", "mode": "lines", "name": label(name), "x": x, "y": y} | style


def figure(data: Sequence[dict[str, Any]], x_title: str, y_title: str, **layout: Any) -> dict[str, Any]:
    for axis, title in (("xaxis", x_title), ("yaxis", y_title)):
        layout[axis] = {"title": {"text": label(title)}} | layout.get(axis, {})
    return {"data": data, "layout": layout}


def is_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as page:
        return page.read(len(_MARKER)) == _MARKER.encode()


@contextmanager
def claim_page(output: StrPath | None, *, force: bool, inputs: Iterable[StrPath] = ()) -> Iterator[Path | None]:
    """Hold the name given to --html, if one was, before the work starts."""
    if output is None:
        yield None
        return
    with claim(output, force=force, ours=is_page, inputs=inputs) as path:
        yield path


def write_page(
    path: Path,
    view: View,
    charts: Sequence[Chart],
    *,
    script: str = "",
    data: object = None,
    charts_first: bool = False,
) -> None:
    """`script` is the package's own JavaScript. It runs once the charts are drawn, and sees `data` and `plots`.

    `charts_first` puts them before the view's last part, for when that is a long table.
    """
    split = len(view.parts) - charts_first
    figures = {"figures": [chart.figure for chart in charts], "template": _TEMPLATE, "data": data}
    # With no "<" in it, nothing in the JSON can end its script element.
    payload = orjson.dumps(figures, default=_as_list).decode().replace("<", "\\u003c")
    own = files("tracekit.analysis.render")
    page = f"""{_MARKER}<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_NO_NETWORK}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{_text(view.title)}</title>
<style>{(own / "page.css").read_text("utf-8")}</style>
<h1>{_text(view.title)}</h1>
{"".join(_parts(view.parts[:split]))}
<main>{"".join(map(_chart, charts))}</main>
{"".join(_parts(view.parts[split:]))}
<script type="application/json" id="payload">{payload}</script>
<script>{(files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")}</script>
<script type="module">{(own / "page.js").read_text("utf-8")}{script}
document.body.dataset.drawn = plots.length;</script>
"""
    with whole_file(path) as partial:
        partial.write_text(page, "utf-8")


def _as_list(array: Any) -> object:
    return array.to_list() if hasattr(array, "to_list") else array.tolist()


def _text(text: object) -> str:
    return html.escape(printable(text))


def _parts(all_parts: Sequence[Line | Table]) -> Iterator[str]:
    for are_lines, parts in itertools.groupby(all_parts, lambda part: isinstance(part, Line)):
        inner = "".join(_line(part) if isinstance(part, Line) else _table(part) for part in parts)
        yield f"<dl>{inner}</dl>" if are_lines else inner


def _line(line: Line) -> str:
    return f'<dt class="{line.tone}">{_text(line.label)}</dt><dd>{_text(line.text)}</dd>'


def _table(table: Table) -> str:
    cells = [[number(cell) for cell in row] for row in table.rows]
    wordy = [any(len(row[column]) > _WORDS for row in cells) for column in range(len(table.columns))]

    def row(tag: str, texts: Sequence[str], link: str | None = None) -> str:
        inner = list(map(_text, texts))
        if link:
            inner[0] = f'<a href="{_text(link)}">{inner[0]}</a>'
        opening = [f'<{tag} class="words">' if is_wordy else f"<{tag}>" for is_wordy in wordy]
        return f"<tr>{''.join(f'{start}{text}</{tag}>' for start, text in zip(opening, inner, strict=True))}</tr>"

    rows = "".join(row("td", texts, link) for texts, link in itertools.zip_longest(cells, table.links))
    return f"<section><div><table>{row('th', table.columns)}{rows}</table></div><p>{_text(table.caption)}</p></section>"


def _chart(chart: Chart) -> str:
    inner = f'<h2>{_text(chart.title)}</h2><p>{_text(chart.caption)}</p><div class="plot"></div>'
    return f'<section class="{"wide" if chart.wide else ""}">{inner}</section>'
