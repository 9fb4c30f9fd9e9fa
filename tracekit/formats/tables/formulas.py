"""What --column and --where name: a column, a path into one, or an SQL expression over such paths.

polars reads the SQL. Its paths cannot follow a list or JSON held in a string, so each path is looked up here first, and
the expression sees a plain column.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from tracekit.common.errors import InputError
from tracekit.formats.ingest.calls import parsed
from tracekit.formats.tables import cells
from tracekit.formats.tables.table import Header, cell_text

Step = str | int
"""A key of an object, or a place in a list as Python counts it."""

_NAME = r'"[^"]+"|\w+'
_PATH = rf'(?:"[^"]+"|[^\W\d]\w*)(?:\.(?:{_NAME})|\[-?\d+\])*+'
_TEXT_OR_PATH = re.compile(rf"'[^']*'|(?<![\w.])({_PATH})(?!\s*\()")  # a name before a bracket is a function's
_STEP = re.compile(rf"\[(-?\d+)\]|({_NAME})")


@dataclass(frozen=True)
class FieldPath:
    column: str
    steps: tuple[Step, ...] = ()

    def values(self, batch: pl.DataFrame) -> pl.Series:
        if not self.steps:
            return batch[self.column]
        texts = batch[self.column].cast(pl.String)
        return pl.Series([cell_text(_reach(text, self.steps)) for text in texts], dtype=pl.String)


@dataclass(frozen=True)
class Formula:
    text: str
    places: Mapping[str, FieldPath]  # by the name that each has in the expression
    expression: pl.Expr | None = None  # None where the formula is one place

    @property
    def columns(self) -> list[str]:
        return [place.column for place in self.places.values()]

    @property
    def reaches_inside(self) -> bool:
        """Whether it goes beyond the header's names, so that only the values can show if it leads anywhere."""
        return any(place.steps for place in self.places.values())

    def values(self, batch: pl.DataFrame, *, counts: bool = False) -> pl.Series:
        """As text, like any cell. `batch` has the columns under their own names. Raises ValueError."""
        found = [place.values(batch).alias(name) for name, place in self.places.items()]
        if self.expression is None:
            return found[0]
        texts = [cells.trimmed(values) for values in found]
        try:
            values = self._computed([_typed(values, counts=counts) for values in texts], batch.height, counts)
        except pl.exceptions.PolarsError as error:
            try:  # as in status = '200'
                values = self._computed(texts, batch.height, counts=False)
            except pl.exceptions.PolarsError:
                raise ValueError(str(error).partition("\n")[0]) from None
        return values if values.dtype in (pl.Datetime, pl.Duration) else values.cast(pl.String)

    def _computed(self, inputs: list[pl.Series], height: int, counts: bool) -> pl.Series:
        assert self.expression is not None
        frame = pl.DataFrame([*inputs, pl.int_range(height, eager=True).alias("row")])
        values = frame.with_columns(value=self.expression)["value"]
        if not (counts and inputs and values.has_nulls()):
            return values
        # Logs leave out a count that is 0, which in SQL would make the whole sum unknown.
        has_any = frame.select(pl.any_horizontal(pl.exclude("row").is_not_null())).to_series()
        with_zeros = frame.fill_null(0).with_columns(value=pl.when(has_any).then(self.expression))
        return values.fill_null(with_zeros["value"])


def find_formula(header: Header, text: str) -> Formula | None:
    """None if the header lacks a column that it needs."""
    is_arithmetic = text not in header.keys and re.search(" [-+*/] ", text)  # `a - b` is not the column a_b
    if not is_arithmetic and (columns := header.find(text)):
        return Formula(columns[0].strip(), {"value": FieldPath(columns[0])})
    if re.fullmatch(_PATH, text):
        place = _find_place(header, text)
        return Formula(text, {"value": place}) if place else None

    places: dict[str, FieldPath] = {}

    def named(found: re.Match[str]) -> str:
        place = _find_place(header, found[1]) if found[1] else None
        if place is None:
            return found[0]
        name = f"place_{len(places)}"
        places[name] = place
        return name

    try:
        expression = pl.sql_expr(_TEXT_OR_PATH.sub(named, text))
    except (pl.exceptions.PolarsError, OSError):
        return None
    return Formula(text, places, expression) if set(expression.meta.root_names()) <= places.keys() else None


def _find_place(header: Header, path: str) -> FieldPath | None:
    """The longest opening of the path that is a column, and the steps that are left."""
    steps: list[Step] = []
    for index, name in _STEP.findall(path):
        if index and not int(index):
            raise InputError(
                f"{path}: lists count from 1, as in SQL. Write [1] for the first item, and [-1] for the last."
            )
        steps.append(name.strip('"') if name else int(index) - (int(index) > 0))
    for size in range(len(steps), 0, -1):
        names = [step for step in steps[:size] if isinstance(step, str)]
        if len(names) == size and (columns := header.find(".".join(names))):
            return FieldPath(columns[0], tuple(steps[size:]))
    return None


def _reach(value: Any, steps: tuple[Step, ...]) -> Any:
    if not steps:
        return value
    value, step = parsed(value), steps[0]
    if isinstance(value, list) and isinstance(step, int):
        return _reach(value[step], steps[1:]) if -len(value) <= step < len(value) else None
    for size in range(1, len(steps) + 1) if isinstance(value, dict) else ():
        key = ".".join(map(str, steps[:size]))  # a key may have dots of its own
        if key in value:
            return _reach(value[key], steps[size:])
    return None


def _typed(values: pl.Series, *, counts: bool) -> pl.Series:
    """Text as numbers or as true and false, if all of it is."""
    if values.dtype != pl.String:
        return values
    readings = (
        cells.counts(values).cast(pl.Int64) if counts else values.cast(pl.Int64, strict=False),
        values.cast(pl.Float64, strict=False),
        values.str.to_lowercase().replace_strict({"true": True, "false": False}, default=None),
    )
    typed = next((read for read in readings if read.null_count() == values.null_count()), values)
    return typed.alias(values.name)
