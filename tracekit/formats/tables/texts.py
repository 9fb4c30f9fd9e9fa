"""A log's text is read twice, so that it is never all in memory: once for what the checks need, and once to be linked.

Each turn repeats its history, so a log can be a hundred times the size of its trace.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import polars as pl

from tracekit.common.jsonio import Json, dumps, loads
from tracekit.content.messages import utf8
from tracekit.formats.ingest.source import Source
from tracekit.formats.tables.fields import VERBATIM
from tracekit.formats.tables.formulas import Formula
from tracekit.formats.tables.table import Cell, Header, batches, value_at

_HOLDS_MESSAGES = r'^\s*\[?\s*\{\s*"'
_JSON_FIELDS = ("body", "messages")
_OPENING_BYTES = 300


def abridgers(
    formulas: Mapping[str, Formula], condition: Formula | None, placeholders: Sequence[str]
) -> dict[str, Cell]:
    """For the first reading, by column. A text that a formula or another field needs stays whole."""
    texts = {field: formula for field, formula in formulas.items() if field in VERBATIM and _is_plain(formula)}
    others = [formula for field, formula in formulas.items() if field not in texts] + ([condition] if condition else [])
    columns = {formula.columns[0] for formula in texts.values()}.difference(*(other.columns for other in others))
    return dict.fromkeys(columns, partial(_abridged, placeholders=placeholders, may_repeat="id" in formulas))


def _abridged(value: Any, placeholders: Sequence[str], *, may_repeat: bool) -> str | None:
    """A long text's opening and its placeholders, and a hash where rows with one id must be compared."""
    if isinstance(value, msgspec.Raw) and memoryview(value)[0] not in b"[{":
        value = loads(bytes(value))
    if value is None:
        return None
    text = bytes(value) if isinstance(value, msgspec.Raw) else utf8(value) if isinstance(value, str) else dumps(value)
    if len(text) > _OPENING_BYTES:
        found = [word for word in map(str.encode, placeholders) if word in text]
        text = b" ".join([text[:_OPENING_BYTES], b"%d" % (hash(text) if may_repeat else 0), *found])
    return text.decode(errors="replace")


def _is_plain(formula: Formula) -> bool:
    return formula.expression is None and not formula.reaches_inside


def without_texts(batch: pl.DataFrame, placeholders: Sequence[str]) -> pl.DataFrame:
    """A hash stands for each text, which still shows a repeated row.

    `has_text` says whether there is a prompt. `body_is_cut` and `messages_is_cut` tell of a placeholder in those.
    """
    prompts = [pl.col("prompt").is_not_null()] if "prompt" in batch.columns else []
    marks: list[pl.Expr] = [
        pl.when(pl.col(field).is_not_null()).then(pl.col(field).hash()) for field in VERBATIM if field in batch
    ]
    for field in filter(batch.columns.__contains__, _JSON_FIELDS):
        is_cut = pl.col(field).str.contains_any(list(placeholders)) if placeholders else pl.lit(False)
        prompts.append(pl.col(field).str.contains(_HOLDS_MESSAGES) & ~is_cut)
        marks.append(is_cut.alias(f"{field}_is_cut"))
    return batch.with_columns(*marks, has_text=pl.any_horizontal(prompts)) if prompts else batch.with_columns(marks)


def texts(source: Source, header: Header, formulas: Mapping[str, Formula]) -> Iterator[Json]:
    """For each line of the table, its fields of text. JSON in them may already be parsed."""
    formulas = {field: formula for field, formula in formulas.items() if field in VERBATIM}
    read = _from_records if source.is_json and all(map(_is_plain, formulas.values())) else _from_cells
    return read(source, header, formulas)


def _from_records(source: Source, header: Header, formulas: Mapping[str, Formula]) -> Iterator[Json]:
    """Spares writing each body out as a cell and parsing it again, which takes longer than linking it."""
    paths = {field: header.keys[formula.columns[0]] for field, formula in formulas.items()}
    for _, record in source.records():
        yield {field: value_at(record, path) for field, path in paths.items()}


def _from_cells(source: Source, header: Header, formulas: Mapping[str, Formula]) -> Iterator[Json]:
    columns = list(dict.fromkeys(column for formula in formulas.values() for column in formula.columns))
    for _, stored in batches(source, header, columns):
        values = [formula.values(stored).alias(field) for field, formula in formulas.items()]
        yield from pl.DataFrame(values).iter_rows(named=True, buffer_size=1)
