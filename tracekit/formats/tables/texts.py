"""A log's text is read twice, so that it is never all in memory: once for what the checks need, and once to be linked.

Each turn repeats its history, so a log can be a hundred times the size of its trace.
"""

import re
from collections.abc import Iterator, Mapping

import polars as pl

from tracekit.common.jsonio import Json, dumps
from tracekit.formats.ingest.source import Source
from tracekit.formats.tables.fields import VERBATIM
from tracekit.formats.tables.formulas import Formula
from tracekit.formats.tables.table import Header, batches, value_at

_HOLDS_MESSAGES = r'^\s*\[?\s*\{\s*"'
_JSON_FIELDS = ("body", "messages")


def without_texts(batch: pl.DataFrame, placeholder: str | None) -> pl.DataFrame:
    """A hash stands for each text, which still shows a repeated row. `has_text` says whether there is a prompt."""
    prompts = [pl.col("prompt").is_not_null()] if "prompt" in batch.columns else []
    for field in filter(batch.columns.__contains__, _JSON_FIELDS):
        is_placeholder = pl.col(field).str.contains(placeholder) if placeholder else pl.lit(False)
        prompts.append(pl.col(field).str.contains(_HOLDS_MESSAGES) & ~is_placeholder)
    hashes = [pl.when(pl.col(field).is_not_null()).then(pl.col(field).hash()) for field in VERBATIM if field in batch]
    return batch.with_columns(*hashes, has_text=pl.any_horizontal(prompts)) if prompts else batch.with_columns(hashes)


def texts(source: Source, header: Header, formulas: Mapping[str, Formula], placeholder: str | None) -> Iterator[Json]:
    """For each line of the table, its fields of text. JSON in them may already be parsed."""
    formulas = {field: formula for field, formula in formulas.items() if field in VERBATIM}
    is_plain = all(formula.expression is None and not formula.reaches_inside for formula in formulas.values())
    read = _from_records if source.is_json and is_plain else _from_cells
    for row in read(source, header, formulas):
        for field in _JSON_FIELDS if placeholder else ():
            value = row.get(field)
            if re.search(placeholder or "", value if isinstance(value, str) else dumps(value).decode()):
                row[field] = None
        yield row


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
