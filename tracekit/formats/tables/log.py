"""Any log with one row per request. A tabular format is a `Layout`: the names under which it has the fields."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import polars as pl

from tracekit.common.errors import InputError
from tracekit.common.limits import MAX_TOKENS
from tracekit.formats.ingest.requests import to_trace
from tracekit.formats.ingest.source import Source
from tracekit.formats.tables import cells
from tracekit.formats.tables.checks import checked
from tracekit.formats.tables.choose import choose_formulas, missing_column
from tracekit.formats.tables.fields import COUNTS, MOMENTS, SPANS, TEXTS, USUAL_NAMES, VERBATIM
from tracekit.formats.tables.formulas import Formula, find_formula
from tracekit.formats.tables.table import Header, batches, headers
from tracekit.formats.tables.texts import abridgers, texts, without_texts

_COLUMN_OF = {"id": "request_id", **{field: f"{field}_ns" for field in (*MOMENTS, *SPANS)}}
_LEAST = [USUAL_NAMES["arrival"], [name for field in ("input_tokens", *TEXTS) for name in USUAL_NAMES[field]]]


@dataclasses.dataclass(frozen=True)
class Layout:
    required: Mapping[str, str]  # by which the format is known
    optional: Mapping[str, str | tuple[str, ...]] = dataclasses.field(default_factory=dict)
    time_unit: str | None = None
    block_size: int = 512
    tokens_source: str = "file"
    fits: Callable[[pl.DataFrame], bool] = lambda _: True  # is shown the first rows' fields, as text
    placeholders: tuple[str, ...] = ()  # words that show a prompt to have been cut short or hidden
    adjust: Callable[[pl.DataFrame], pl.DataFrame] = lambda rows: rows

    def recognises(self, source: Source) -> bool:
        if not self.required:
            return any(all(any(map(header.find, names)) for names in _LEAST) for header in headers(source))
        if not any(map(self._has_required, headers(source))):
            return False
        header, formulas = self._formulas(source)
        opening = next(_batches(source, header, formulas, self.placeholders), None)
        return opening is None or self.fits(opening)

    def read(self, source: Source) -> pl.DataFrame:
        header, formulas = self._formulas(source)
        rows = self._parsed(source, header, formulas)
        names = {field: formula.text for field, formula in formulas.items() if field in rows.columns}
        if not self.required:
            source.notes.append("columns: " + ", ".join(f"{field}={name}" for field, name in names.items()))
        rows = checked(source, rows.rename(_COLUMN_OF, strict=False), names, is_known=bool(self.required))
        rows = rows.with_columns(tokens_source=pl.lit(self.tokens_source))
        rows = self.adjust(rows).drop(VERBATIM, strict=False)
        kept_formulas = {field: formulas[field] for field in names}
        return to_trace(source, rows, self.block_size, texts(source, header, kept_formulas))

    def _has_required(self, header: Header) -> bool:
        formulas = (find_formula(header, text) for text in self.required.values())
        return all(formula and not formula.reaches_inside for formula in formulas)

    def _formulas(self, source: Source) -> tuple[Header, dict[str, Formula]]:
        own = {**self.required, **self.optional}
        names = {field: (known,) if isinstance(known, str) else known for field, known in own.items()}
        return choose_formulas(source, names or USUAL_NAMES, list(self.required))

    def _parsed(self, source: Source, header: Header, formulas: Mapping[str, Formula]) -> pl.DataFrame:
        parsers = {field: self._parser(source, header, field, formula.text) for field, formula in formulas.items()}
        parsed = {field: parser for field, parser in parsers.items() if parser}
        rest = []
        for batch in _batches(source, header, formulas, self.placeholders):
            source.count("rows that --where leaves out", batch.filter(is_picked=False).height)
            batch = batch.filter("is_picked").drop("is_picked")
            for field, parser in parsed.items():
                parser.add(batch[field], batch["at"])
            if "status" in formulas:
                batch = batch.with_columns(cells.translated(batch["status"], cells.status_of))
            rest.append(without_texts(batch.drop(*parsed), self.placeholders))
        if not any(batch.height for batch in rest):
            raise source.error("has no row that --where picks." if source.options.where else "has no requests.")
        rows = pl.concat(rest, rechunk=False).with_columns(
            parser.finish().alias(field) for field, parser in parsed.items()
        )
        dead_ends = [field for field, formula in formulas.items() if formula.reaches_inside and not rows[field].count()]
        for field in set(dead_ends) & source.options.columns.keys():
            raise source.error(f"has no row with a value for --column {field}={formulas[field].text}. Check the path.")
        return rows.drop(dead_ends)

    def _parser(self, source: Source, header: Header, field: str, name: str) -> cells.Column | None:
        if field in COUNTS:
            return cells.Column(source, name, f"a whole number from 0 to {MAX_TOKENS:,}", lambda _: {"": cells.counts})
        if field == "hash_ids":
            return cells.Column(source, name, "a list of whole numbers", lambda _: {"": cells.id_lists})
        if field not in MOMENTS + SPANS:
            return None
        is_rescaled = not header.find(name) and ("*" in name or "/" in name)  # as is latency_ms / 1000
        asked, named = source.options.time_unit, None if is_rescaled else cells.named_unit(name)
        unit = asked or named if field in MOMENTS else named or asked
        readings = partial(
            cells.time_readings, source, name, unit=unit, usual_unit=self.time_unit, semicolons=header.separator == ";"
        )
        expected = (
            "a time from 0 up with all its digits, spelled like the rest. For an unusual date, give --time-format"
        )
        return cells.Column(source, name, expected, readings)


ANY_LOG = Layout({})


def has_numeric_times(rows: pl.DataFrame) -> bool:
    """For a format whose times are numbers, so that a log with the same names and dates is not taken for it."""
    return not rows["arrival"].cast(pl.String).str.contains(r"\d[-/:]\d").any()


def _batches(
    source: Source, header: Header, formulas: Mapping[str, Formula], placeholders: tuple[str, ...]
) -> Iterator[pl.DataFrame]:
    """The fields as text, `at`, `is_picked`, and `line`, which counts the table's rows. Empty rows are left out."""
    where = source.options.where
    condition = find_formula(header, where) if where else None
    if where and not condition:
        raise missing_column(source, header, f"that --where {where!r} needs, or that is no SQL. Text goes in 'quotes'")
    used = [*formulas.values(), *filter(None, [condition])]
    columns = list(dict.fromkeys(column for formula in used for column in formula.columns))
    lines_read = 0
    for places, stored in batches(source, header, columns, abridgers(formulas, condition, placeholders)):
        lines = pl.int_range(lines_read, lines_read + stored.height, dtype=pl.UInt32, eager=True)
        lines_read += stored.height
        is_row = _has_a_value(stored)
        if header.separator:  # files that were joined end to end repeat their header
            is_row &= stored[columns[0]].str.strip_chars().ne_missing(columns[0].strip())
        places, lines, stored = places.filter(is_row), lines.filter(is_row), stored.filter(is_row)
        if stored.is_empty():
            continue
        fields = []
        for field, formula in formulas.items():
            values = _values(source, f"--column {field}", formula, stored, counts=field in COUNTS)
            fields.append((values if field in VERBATIM else cells.trimmed(values)).alias(field))
        batch = pl.DataFrame(fields).with_columns(at=places, line=lines, is_picked=_picked(source, condition, stored))
        yield batch.filter(pl.any_horizontal(pl.col(*formulas).is_not_null()))


def _has_a_value(stored: pl.DataFrame) -> pl.Series:
    """One column usually settles it, which spares trimming whole prompts."""
    found = pl.repeat(False, stored.height, eager=True)
    for values in sorted(stored, key=pl.Series.estimated_size):
        if not found.all():
            found |= cells.trimmed(values).is_not_null()
    return found


def _picked(source: Source, condition: Formula | None, stored: pl.DataFrame) -> pl.Expr:
    if condition is None:
        return pl.lit(True)
    answers = _values(source, "--where", condition, stored, counts=False).cast(pl.String).str.to_lowercase()
    if not answers.drop_nulls().is_in(["true", "false"]).all():
        raise InputError(
            f"--where: {condition.text!r} is neither true nor false. Write it like \"role = 'assistant'\"."
        )
    return pl.lit(answers.eq_missing("true"))


def _values(source: Source, option: str, formula: Formula, stored: pl.DataFrame, *, counts: bool) -> pl.Series:
    try:
        return formula.values(stored, counts=counts)
    except ValueError as error:
        raise source.error(f"has values that {option} {formula.text!r} cannot be worked out for: {error}.") from None
