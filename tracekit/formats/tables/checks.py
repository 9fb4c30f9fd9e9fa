"""Values of a log that cannot be right. Where the format is known they are mended; otherwise the import stops."""

from collections.abc import Mapping

import polars as pl

from tracekit.common.units import NS_PER_UNIT
from tracekit.formats.ingest.source import Source

_LONGEST_REQUEST_NS = NS_PER_UNIT["d"]  # an end that is later than this is on another clock
_LEAST_TOTALLED = 5  # rows; a few round lengths can add up to the next by chance
_ANSWERED_FROM_CACHE = r"(?i)^(true|yes|1|(semantic[ _])?hit)$"


def checked(source: Source, rows: pl.DataFrame, names: Mapping[str, str], *, is_known: bool) -> pl.DataFrame:
    """`names` says where each field came from. The rows come back with spans in place of moments."""
    if "cache_hit" in names:
        is_hit = pl.col("cache_hit").str.contains(_ANSWERED_FROM_CACHE).fill_null(False)
        rows = kept(source, rows, ~is_hit, "rows that a gateway answered from its own cache, left out")
    if "input_tokens" in names and all(map(_ends_in_a_total, rows.select("^(in|out)put_tokens$"))):
        rows = kept(source, rows, pl.int_range(pl.len()) < rows.height - 1, "a last row of totals, left out")
    if "id" in names:
        rows = _without_repeats(source, rows, names["id"], is_known)
    if "cached_tokens" in names and "input_tokens" in names:
        rows = _with_possible_cache_counts(source, rows, names, is_known)
    for moment, span in (("end", "duration_ns"), ("first_token", "ttft_ns")):
        if moment in names and span not in rows.columns:
            rows = rows.with_columns(_since_arrival(source, rows, moment, names, is_known).alias(span))
    return rows.drop("end_ns", "first_token_ns", "cache_hit", strict=False)


def kept(source: Source, rows: pl.DataFrame, wanted: pl.Expr, others: str) -> pl.DataFrame:
    """The wanted rows. The others are counted under that name."""
    left = rows.filter(wanted)
    source.count(others, rows.height - left.height)
    return left


def _ends_in_a_total(counts: pl.Series) -> bool:
    above = counts.head(-1).cast(pl.Int64)
    return len(above) >= _LEAST_TOTALLED and above.sum() > 0 and counts[-1] == above.sum()


def _without_repeats(source: Source, rows: pl.DataFrame, name: str, is_known: bool) -> pl.DataFrame:
    has_no_id = pl.col("request_id").is_null()
    if rows.select((pl.col("request_id").is_first_distinct() | has_no_id).all()).item():
        return rows
    same = pl.struct(pl.col("^(request_id|input_tokens)$") if is_known else pl.exclude("at", "line", "hash_ids"))
    rows = kept(source, rows, same.is_first_distinct() | has_no_id, "repeated rows, left out")
    again = rows.filter(~pl.col("request_id").is_first_distinct() & ~has_no_id)
    if again.height and not is_known:
        raise source.error(
            f"repeats the {name} {again['request_id'][0][:60]!r} of an earlier row, so one request is probably logged"
            " several times. Keep one row for each with --where. If they are different requests, add --column id=",
            again["at"][0],
        )
    return rows


def _with_possible_cache_counts(
    source: Source, rows: pl.DataFrame, names: Mapping[str, str], is_known: bool
) -> pl.DataFrame:
    prompt, cached = pl.col("input_tokens"), pl.col("cached_tokens")
    wrong = rows.filter(cached > prompt)
    if wrong.is_empty():
        return rows
    if not is_known:
        prompt_name, cached_name = names["input_tokens"], names["cached_tokens"]
        raise source.error(
            f"has {wrong['cached_tokens'][0]:,} cached tokens in a prompt of {wrong['input_tokens'][0]:,}, so"
            f" {prompt_name} probably leaves out the cache. Add up the prompt's parts, any cache writes too:"
            f" --column 'input_tokens={prompt_name} + {cached_name}'",
            wrong["at"][0],
        )
    source.count("cached counts above their prompt's, taken as unknown", wrong.height)
    return rows.with_columns(pl.when(cached <= prompt).then(cached))


def _since_arrival(
    source: Source, rows: pl.DataFrame, moment: str, names: Mapping[str, str], is_known: bool
) -> pl.Expr:
    since = pl.col(f"{moment}_ns") - pl.col("arrival_ns")
    is_possible = since.is_between(0, _LONGEST_REQUEST_NS)
    wrong = rows.filter(~is_possible).select("at", since=since)
    if wrong.height and not is_known:
        when = "before" if wrong["since"][0] < 0 else "over a day after"
        raise source.error(
            f"has {names[moment]} {when} {names['arrival']}, so the two are probably swapped, or on different clocks."
            f" Give a length of time, as in --column 'duration=END - START', or leave it out with --column {moment}=",
            wrong["at"][0],
        )
    source.count("ends and first tokens at an impossible time, taken as unknown", wrong.height)
    return pl.when(is_possible).then(since)
