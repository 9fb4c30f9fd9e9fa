"""Turns a column of text into counts, times or statuses, however a program or a spreadsheet has spelled them."""

import re
from collections.abc import Callable
from functools import partial
from itertools import product

import polars as pl

from tracekit.common.errors import InputError
from tracekit.common.limits import MAX_TOKENS
from tracekit.common.units import NS_PER_UNIT, SECOND
from tracekit.formats.ingest.source import Source

Reading = Callable[[pl.Series], pl.Series]
"""One way to read a column. It gives null for a value that it cannot read."""

_NO_VALUE = [
    spelling
    for word in ("", "-", "null", "none", "nan", "na", "n/a", "#n/a", "\\n")
    for spelling in (word, word.upper(), word.title(), word.replace("nan", "NaN"))
]
_GROUPING = "[ '\u2019\u00a0\u202f{}]"
_LATEST_NS = 2**62  # the year 2116
_DATES = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d/%B/%Y"),
    *(
        f"{day}{year}"
        for day in ("%d/%m/", "%m/%d/", "%d-%m-", "%m-%d-", "%d.%m.", "%d-%B-", "%d %B ", "%B %d ")
        for year in ("%Y", "%y")
    ),
]
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p", "%H%M%S%.f")
_STATUSES = {
    "ok": r"ok|success(ful)?|succeeded|completed?|done|finished|2\d\d",
    "cancelled": r"cancell?ed|aborted|499",
    "retried": "retried",
    "failed": r"fail(ed|ure)?|error|timeout|timed.out|5\d\d",
    "rejected": r"rejected|[34]\d\d",
}


def trimmed(values: pl.Series) -> pl.Series:
    """Without the spaces around, and null for the usual ways to write no value."""
    if values.dtype != pl.String:
        return values
    text = pl.first().str.strip_chars()
    return values.to_frame().select(pl.when(~text.is_in(_NO_VALUE)).then(text)).to_series()


def status_of(value: str) -> str | None:
    """A trace's status from a word or an HTTP code."""
    return next((name for name, words in _STATUSES.items() if re.fullmatch(rf"({words})(\.0)?", value, re.I)), None)


def translated(values: pl.Series, translate: Callable[[str], str | None]) -> pl.Series:
    known = {value: translate(value) for value in values.drop_nulls().unique()}
    return values.replace_strict(known, default=None, return_dtype=pl.String)


def counts(values: pl.Series) -> pl.Series:
    """A count is whole, so a mark before three digits separates thousands, unless all values end in .000."""
    numbers = values.cast(pl.Int64, strict=False)
    if numbers.null_count() > values.null_count():
        text, marks = pl.first(), _GROUPING.format(".,")
        text = text if not values.str.contains(r"[.,]000$").all() else text.str.head(-4)
        text = text.str.replace(r"[.,](0|00|0{4,})$", "")
        text = (
            pl.when(text.str.contains(rf"^[1-9]\d?\d?({marks}\d{{3}})+$"))
            .then(text.str.replace_all(marks, ""))
            .otherwise(text)
        )
        number = text.cast(pl.Float64, strict=False)
        numbers = values.to_frame().select(pl.when(number == number.floor()).then(number)).to_series()
    return _within(numbers, 0, MAX_TOKENS).cast(pl.Int32)


def id_lists(values: pl.Series) -> pl.Series:
    """Lists of 64-bit ids, signed or not, from `[1, 2, 3]`."""
    ids = (
        pl.first()
        .str.replace_all(r"\.0\b", "")
        .str.extract_all(r"[^\s,;\[\]\"]+")
        .cast(pl.List(pl.Int128), strict=False)
    )
    wrapped = ids.list.eval(((pl.element() + 2**63) % 2**64 - 2**63).cast(pl.Int64))
    return values.to_frame().select(pl.when(ids.list.count_matches(None) == 0).then(wrapped)).to_series()


class Column:
    """Reads a column batch by batch, in every way that fits all of it, and refuses to choose between two."""

    def __init__(self, source: Source, name: str, expected: str, readings: Callable[[pl.Series], dict[str, Reading]]):
        self._source, self._name, self._expected, self._readings_for = source, name, expected, readings
        self._readings: dict[str, Reading] | None = None
        self._read: dict[str, list[pl.Series]] = {}
        self._leading_nulls = 0
        self._disputed: tuple[int, str] | None = None

    def add(self, values: pl.Series, at: pl.Series) -> None:
        if self._readings is None:
            if values.null_count() == len(values):
                self._leading_nulls += len(values)
                return
            self._readings = self._readings_for(values.drop_nulls())
        read = {label: reading(values) for label, reading in self._readings.items()}
        fitting = {label: found for label, found in read.items() if found.null_count() == values.null_count()}
        if not fitting:
            misfits = [(found.is_null() & values.is_not_null()).arg_max() or 0 for found in read.values()]
            row = max(misfits, default=values.is_not_null().arg_max() or 0)
            raise self._error(at[row], values[row], f"which is not {self._expected}")
        self._readings = {label: self._readings[label] for label in fitting}
        first, *others = fitting.values()
        for label, found in fitting.items():
            self._read.setdefault(label, []).append(first if others and found.equals(first) else found)
            if not self._disputed and others and len(differing := (found != first).arg_true()):
                self._disputed = at[differing[0]], values[differing[0]]

    def finish(self) -> pl.Series:
        whole = {label: pl.concat(self._read[label], rechunk=False) for label in self._readings or ()}
        first, *others = list(whole.values()) or [pl.Series(dtype=pl.Int64)]
        if self._disputed and not all(first.equals(other) for other in others):
            raise self._error(*self._disputed, f"which can be read in two ways. {' or '.join(list(whole)[:2])}")
        return pl.concat([first.clear(self._leading_nulls), first], rechunk=False)

    def _error(self, at: int, value: object, why: str) -> InputError:
        return self._source.error(f"has {self._name} = {str(value)[:60]!r}, {why}.", at)


def named_unit(name: str) -> str | None:
    """The unit that ends a column's name: `ttft_ms`, `latencyMs`, `Elapsed (s)`."""
    words = re.findall(r"[a-zµ]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    spellings = {"ns": "ns|nanos?|nanoseconds", "us": "[uµ]s|micros|microseconds", "ms": "ms|millis|milliseconds"}
    spellings["s"] = "s|secs?|seconds"
    return next((unit for unit, known in spellings.items() if words and re.fullmatch(known, words[-1])), None)


def time_readings(
    source: Source, name: str, values: pl.Series, *, unit: str | None, usual_unit: str | None, semicolons: bool
) -> dict[str, Reading]:
    """The ways in which a column that opens with these values could hold times. Each gives nanoseconds."""
    if values.dtype != pl.String:
        return {"": lambda times: _from_micros(times.dt.cast_time_unit("us").to_physical())}
    opening = values.head(1)
    size = _number(opening, ".").fill_null(_number(opening, ",")).cast(pl.Float64).abs().item()
    if size is None or (source.options.time_format and _date_readings(opening, source.options.time_format)):
        return _date_readings(opening, source.options.time_format)
    if unit is None:
        # A number as large as a Unix time gives its unit away.
        unit = next(
            (known for known in ("s", "ms", "us", "ns") if 0.8e18 < size * NS_PER_UNIT[known] < 4e18), usual_unit
        )
        if unit is None and 40_000 < size < 60_000 and size % 1:
            raise source.error(
                f"has {name} = {opening[0]!r}: a spreadsheet's days, or seconds? Give --time-unit d or s."
            )
        source.notes.append(f"{name} read in {unit or 's'} (--time-unit sets another unit)")
    scaled = partial(_scaled, unit_ns=NS_PER_UNIT[unit or "s"])
    point, comma = partial(scaled, mark="."), partial(scaled, mark=",")
    # Where every value has its mark, that is a decimal mark: thousands would leave the small values bare.
    if not semicolons and not values.str.contains(",", literal=True).any():
        return {"": point}
    if values.str.contains(r"^\d+[.,]\d+$").all():
        return {"": comma if "," in opening[0] else point}
    return {"Save the file without thousands separators": point, "with a point as its decimal mark": comma}


def _number(values: pl.Series, mark: str) -> pl.Series:
    """As exact decimals, since a float would blur the microseconds of a Unix time."""
    exact, text = pl.Decimal(38, 9), pl.first()
    # A spreadsheet writes 1.70016E+12 for a long number, whose other digits are then lost.
    text = pl.when(~text.str.contains(r"^\d([.,]\d{1,8})?E\+(09|1\d)$")).then(text)
    if mark == "," or values.cast(exact, strict=False).null_count() > values.null_count():
        marks = _GROUPING.format("," if mark == "." else ".")
        valid = text.str.contains(rf"^[+-]?(\d*|[1-9]\d?\d?({marks}\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?$")
        text = pl.when(valid).then(text.str.replace_all(marks, "").str.replace(",", ".", literal=True))
    return values.to_frame().select(text.cast(exact, strict=False)).to_series()


def _scaled(values: pl.Series, *, unit_ns: int, mark: str) -> pl.Series:
    billionths = _within(_number(values, mark).to_physical(), 0, _LATEST_NS * SECOND // unit_ns)
    return billionths.to_frame().select(pl.first() * unit_ns // SECOND).to_series().cast(pl.Int64)


def _date_readings(opening: pl.Series, asked: str | None) -> dict[str, Reading]:
    forms = [asked] if asked else [f"{day} {clock}{zone}" for day, clock, zone in product(_DATES, _CLOCKS, ("", "%#z"))]
    try:
        tried = (
            pl.concat([opening, _tidy(opening)]).to_frame().select(**{form: _dates(pl.first(), form) for form in forms})
        )
    except pl.exceptions.PolarsError:
        raise InputError(
            f"--time-format: {asked!r} is not a form of date. Write it like '%d/%m/%Y %H:%M:%S'."
        ) from None
    fitting = [times.name for times in tried if times.count() and _from_micros(times).count()]
    return {f"--time-format '{form}'": partial(_read_dates, form=form) for form in fitting}


def _read_dates(values: pl.Series, form: str) -> pl.Series:
    # Tidying is slow, and ISO dates need none.
    as_written = form.replace("%d %H", "%dT%H") if str(values.first())[10:11] == "T" else form
    times = _from_micros(values.to_frame().select(_dates(pl.first(), as_written)).to_series())
    if times.null_count() == values.null_count():
        return times
    return times.fill_null(_from_micros(_tidy(values).to_frame().select(_dates(pl.first(), form)).to_series()))


def _tidy(dates: pl.Series) -> pl.Series:
    """With one space between the date and the time, and without a weekday or a name for UTC."""
    dates = dates.str.replace(r"(\d)T(\d)|(/\d{4}):(\d\d:)", "$1$3 $2$4").str.replace(r"(:\d\d),(\d)", "$1.$2")
    dates = dates.str.replace(r"^[A-Za-z]+day,? |^[A-Z][a-z]{2}, ", "").str.replace_all(r"[,\s]+", " ")
    return dates.str.replace(r" ?(UTC|GMT)$", "Z")


def _dates(text: pl.Expr, form: str) -> pl.Expr:
    """A time without a zone is taken as UTC. Parsed in microseconds, since nanoseconds wrap round on a stray year."""
    return text.str.to_datetime(form, time_unit="us", strict=False, cache=False).to_physical()


def _from_micros(micros: pl.Series) -> pl.Series:
    return _within(micros, 0, _LATEST_NS // 1000) * 1000


def _within(numbers: pl.Series, low: int, high: int) -> pl.Series:
    return numbers.to_frame().select(pl.when(pl.first().is_between(low, high)).then(pl.first())).to_series()
