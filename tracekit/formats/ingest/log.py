"""Any log with one row per request. A tabular format is a `Layout`: the names under which it has the fields."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial

import polars as pl

from tracekit.common.limits import MAX_TOKENS
from tracekit.formats.ingest import cells
from tracekit.formats.ingest.requests import to_trace
from tracekit.formats.ingest.source import Source
from tracekit.formats.ingest.table import Header, batches, headers

_MOMENTS, _SPANS = ("arrival", "first_token", "end"), ("duration", "ttft", "think")
_COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "block_size")
_VERBATIM = ("body", "messages", "reply")

# Every field, with the names under which it is found unasked. Case and punctuation do not count.
USUAL_NAMES = {
    "arrival": "arrival arrival_ns arrival_ms arrival_time timestamp timestamp_ms start_time ts time created_at",
    "input_tokens": "input_tokens prompt_tokens input_length usage.input_tokens usage.prompt_tokens",
    "output_tokens": "output_tokens completion_tokens output_length usage.output_tokens usage.completion_tokens",
    "cached_tokens": "cached_tokens usage.prompt_tokens_details.cached_tokens",
    "session": "session session_id conversation_id",
    "parent_session": "parent_session parent_session_id",
    "id": "request_id id",
    "parent": "parent",
    "group": "group tenant",
    "api": "api",
    "model": "model model_name",
    "status": "status status_code http_status",
    "duration": "duration_ns duration_ms duration_s latency_ms latency_s",
    "ttft": "ttft_ns ttft_ms ttft_s",
    "think": "think_ns think_ms think_s",
    "end": "end_time",
    "first_token": "first_token_time",
    "hash_ids": "hash_ids",
    "block_size": "block_size",
    "body": "body request_body",
    "messages": "messages",
    "reply": "reply response response_body",
}
_LEAST = [USUAL_NAMES["arrival"].split(), [*USUAL_NAMES["input_tokens"].split(), "body", "request_body", "messages"]]


@dataclasses.dataclass(frozen=True)
class Layout:
    required: Mapping[str, str]  # by which the format is known
    optional: Mapping[str, str] = dataclasses.field(default_factory=dict)
    time_unit: str | None = None
    block_size: int = 512
    tokens_source: str = "file"
    adjust: Callable[[pl.DataFrame], pl.DataFrame] = lambda rows: rows

    def recognises(self, source: Source) -> bool:
        needs = [[name] for name in self.required.values()] or _LEAST
        return any(all(any(map(header.find, names)) for names in needs) for header in headers(source))

    def read(self, source: Source) -> pl.DataFrame:
        header, columns = self._header(source)
        if not self.required:
            source.notes.append("columns: " + ", ".join(f"{field}={name}" for field, name in columns.items()))
        rows = self._parsed(source, header, columns).with_columns(tokens_source=pl.lit(self.tokens_source))
        return to_trace(source, self.adjust(rows), self.block_size)

    def _header(self, source: Source) -> tuple[Header, dict[str, str]]:
        """The line that names the most fields, and the column of each."""
        asked = source.options.columns
        names = {field: usual.split() for field, usual in USUAL_NAMES.items() if not self.required}
        names |= {field: [name] for field, name in {**self.required, **self.optional, **asked}.items() if name}
        names = {field: known for field, known in names.items() if asked.get(field) != ""}

        def matches(header: Header) -> dict[str, list[str]]:
            found = {field: next(filter(None, map(header.find, known)), []) for field, known in names.items()}
            taken = [column for field in asked for column in found.get(field, ())]
            return {
                field: match for field, match in found.items() if match and (field in asked or match[0] not in taken)
            }

        header = max(headers(source), key=lambda header: (len(matches(header)), len(header.keys)), default=Header({}))
        found = matches(header)
        listed = ", ".join(name.strip()[:40] for name in list(header.keys)[:30]) or "none"
        has_text = "body" in found or "messages" in found
        for needed in (*filter(asked.get, asked), *self.required, "arrival", *(() if has_text else ["input_tokens"])):
            if needed not in found and needed in names:
                what = repr(names[needed][0]) if needed in asked or self.required else f"for {needed}"
                raise source.error(
                    f"has no column {what}. Name it with --column {needed}=NAME.\nIts columns: {listed}."
                )
        for name, *others in found.values():
            if others or [known.strip() for known in header.keys].count(name) > 1:
                raise source.error(f"has two columns named {name!r}. Rename one.")
        if "parent" in found and "id" not in found:
            raise source.error("has parents but no ids for them to name. Give --column id=NAME.")
        return header, {field: match[0] for field, match in found.items()}

    def _parsed(self, source: Source, header: Header, columns: Mapping[str, str]) -> pl.DataFrame:
        parsers = {field: self._parser(source, header, field, name) for field, name in columns.items()}
        parsed = {field: parser for field, parser in parsers.items() if parser}
        rest = []
        for batch in batches(source, header, columns):
            batch = batch.with_columns(cells.trimmed(batch[field]) for field in columns if field not in _VERBATIM)
            if header.separator:  # files that were joined end to end repeat their header
                batch = batch.filter(pl.col("arrival").ne_missing(columns["arrival"]))
            batch = batch.filter(pl.any_horizontal(pl.exclude("at").is_not_null()))
            for field, parser in parsed.items():
                parser.add(batch[field], batch["at"])
            if "status" in columns:
                batch = batch.with_columns(cells.translated(batch["status"], cells.status_of))
            rest.append(batch.drop(*parsed))
        if not rest:
            raise source.error("has no requests.")
        rows = pl.concat(rest, rechunk=False).rename({"id": "request_id"}, strict=False)
        rows = rows.with_columns(
            parser.finish().alias(f"{field}_ns" if field in _MOMENTS + _SPANS else field)
            for field, parser in parsed.items()
        )
        for moment, span in (("end_ns", "duration_ns"), ("first_token_ns", "ttft_ns")):
            if moment in rows.columns and span not in rows.columns:
                since = pl.col(moment) - pl.col("arrival_ns")
                rows = rows.with_columns(pl.when(since >= 0).then(since).alias(span))
        return rows.drop("end_ns", "first_token_ns", strict=False)

    def _parser(self, source: Source, header: Header, field: str, name: str) -> cells.Column | None:
        if field in _COUNTS:
            return cells.Column(source, name, f"a whole number from 0 to {MAX_TOKENS:,}", lambda _: {"": cells.counts})
        if field == "hash_ids":
            return cells.Column(source, name, "a list of whole numbers", lambda _: {"": cells.id_lists})
        if field not in _MOMENTS + _SPANS:
            return None
        asked, named = source.options.time_unit, cells.named_unit(name)
        unit = asked or named if field in _MOMENTS else named or asked
        readings = partial(
            cells.time_readings, source, name, unit=unit, usual_unit=self.time_unit, semicolons=header.separator == ";"
        )
        expected = (
            "a time from 0 up with all its digits, spelled like the rest. For an unusual date, give --time-format"
        )
        return cells.Column(source, name, expected, readings)


ANY_LOG = Layout({})
