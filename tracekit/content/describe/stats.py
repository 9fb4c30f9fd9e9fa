"""Describes a trace in figures. Messages are read a batch at a time, and only numbers are kept of them."""

from tempfile import TemporaryFile
from typing import IO, NamedTuple, cast

import numpy as np
import polars as pl

from tracekit.common.units import MS, SECOND
from tracekit.content.blocks import BlockEncoder
from tracekit.content.cache import IdealCache
from tracekit.content.describe.figures import (
    BatchTotals,
    CacheNeeds,
    NamedTotals,
    Percentiles,
    RateOverTime,
    TraceFigures,
    TraceTotals,
)
from tracekit.content.describe.lru import LruCurve, PromptTree
from tracekit.content.hits import IS_BATCH, HitTokens, ideal_hits, ratio, seen_hits
from tracekit.trace.graph import positions_of
from tracekit.trace.history import IS_REPLAYED
from tracekit.trace.read import Trace
from tracekit.trace.schema import NOT_REPLAYED

_KEPT = [
    *("arrival_ns", "session", "group", "model", "api", "status", "tokens_source"),
    *("think_ns", "input_tokens", "output_tokens", "cached_tokens", "measured"),
]
_WINDOWS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 86_400, 7 * 86_400, 90 * 86_400)
_MOST_WINDOWS = 60
_MOST_LISTED = 100  # groups or models


class Description(NamedTuple):
    figures: TraceFigures
    requests: pl.DataFrame  # the narrow columns, with `prompt_tokens` and `hit_tokens` as the cache model counts them


def describe(trace: Trace) -> Description:
    requests, prompts = scan(trace)
    curve = LruCurve(prompts, requests["measured"].to_numpy())
    # These queries are lazy, so that they copy only the columns that they use.
    by_session = requests.lazy().group_by("session", maintain_order=True)
    sessions = by_session.agg(pl.len(), ns=pl.max("arrival_ns") - pl.min("arrival_ns")).collect()
    gaps, fan_in = requests["arrival_ns"].diff().drop_nulls(), requests["parent_count"]
    generating = requests.lazy().filter(~IS_BATCH).select("input_tokens", "output_tokens").collect()
    figures: TraceFigures = {
        "trace": trace.name,
        **_totals(requests, trace.duration_ns),
        "duration_s": trace.duration_ns / SECOND,
        "recorded_hit_ratio": requests.select(_measured_ratio(seen_hits("cached_tokens", "input_tokens"))).item(),
        "lead_in_requests": int((~requests["measured"]).sum()),
        "not_replayed": int(requests["status"].is_in(NOT_REPLAYED).sum()),
        "requests_with_parents": int((fan_in > 0).sum()),
        "joins": int((fan_in > 1).sum()),
        "unknown_input_tokens": requests["input_tokens"].null_count(),
        "unknown_output_tokens": requests["output_tokens"].null_count(),
        "burstiness": _burstiness(gaps),
        "rate_over_time": _rate_over_time(requests["arrival_ns"], trace.duration_ns),
        "input_length": _spread(generating["input_tokens"]),
        "output_length": _spread(generating["output_tokens"]),
        "turns": _spread(sessions["len"]),
        "session_s": _spread(sessions["ns"] / SECOND),
        "think_ms": _spread(requests["think_ns"] / MS),
        "interarrival_ms": _spread(gaps / MS),
        "batch_apis": _batch_apis(requests.filter(IS_BATCH)),
        "cache": _cache(curve, requests),
        "groups": _totals_by(requests, "group", trace.duration_ns),
        "models": _totals_by(requests, "model", trace.duration_ns),
        "content": _counts(requests["content"]),
        "api": _counts(requests["api"]),
        "status": _counts(requests["status"]),
        "tokens_source": _counts(requests["tokens_source"]),
        "longest_session": sessions.select(pl.col("session").get(pl.col("len").arg_max())).item(),
        "origin": trace.origin,
    }
    return Description(figures, requests)


def totals_without_text(trace: Trace) -> TraceTotals:
    """The totals of `describe` alone, which take far less time and memory. The trace has no text."""
    cache = IdealCache(holds_replies=True)
    requests = pl.concat(
        rows.select(*_KEPT, prompt_tokens="input_tokens", hit_tokens=cache.hit_tokens(rows)) for rows in trace.batches()
    )
    return _totals(requests, trace.duration_ns)


def scan(trace: Trace) -> tuple[pl.DataFrame, PromptTree]:
    """The narrow columns of `Description.requests`, and what each prompt shares with an earlier one."""
    # Which request brought each block is needed only at the end, and is most of what there is to keep.
    with TemporaryFile() as brought:
        batches, again = _read(trace, brought)
        brought.seek(0)
        found = [pl.DataFrame(np.load(brought)).join(again, on="block") for _ in batches]
    requests = pl.concat(batches)
    return requests, _prompts(requests, pl.concat(found).filter(pl.col("first") < pl.col("row")), trace)


def _read(trace: Trace, brought: IO[bytes]) -> tuple[list[pl.DataFrame], pl.DataFrame]:
    """The batches' narrow columns, and each `row` with its last known `block`. Each batch's new blocks are saved."""
    cache, encoder, start = IdealCache(holds_replies=True), BlockEncoder(b"inspect"), 0
    batches, last_known = [], []
    stored = trace.columns("added").select(pl.col("added").is_not_null()).collect(engine="streaming").to_series()
    for rows in trace.batches():
        has_text, plain = rows["options"].is_not_null(), encoder.convert(rows)
        hits, blocks = cache.take(plain)
        hits = hits.set(rows.select(IS_BATCH).to_series(), None)
        content = pl.when(has_text).then(pl.lit("text")).when(stored[start : start + rows.height])
        batches.append(
            rows.select(
                *_KEPT,
                plain["base"],
                content=content.then(pl.lit("blocks")).otherwise(pl.lit("lengths")),
                texts=pl.col("added").list.len() - (pl.col("api") == "rerank"),  # less the query
                parent_count=pl.col("parents").list.len(),
                prompt_tokens=plain["input_tokens"],
                hit_tokens=hits,
            )
        )
        blocks = blocks.filter(pl.lit(hits.is_not_null()).gather("row")).with_columns(pl.col("row") + start)
        np.save(brought, blocks.filter("is_new").select("block", first="row").to_numpy(structured=True))
        last_known.append(blocks.filter(~pl.col("is_new")).unique("row", keep="last").drop("is_new"))
        start += rows.height
    return batches, pl.concat(last_known)


def _prompts(requests: pl.DataFrame, again: pl.DataFrame, trace: Trace) -> PromptTree:
    """A request takes its known tokens from the one that brought its last known block, or else from its base.

    `again` has such a `row`, and the `first` with that block.
    """
    base = requests["base"]
    source = np.where(base.is_null(), -1, positions_of(base.fill_null(0).to_numpy(), trace.ids)).astype(np.int64)
    source[again["row"].to_numpy()] = again["first"].to_numpy()
    unsent = requests["hit_tokens"].is_null().to_numpy()
    while len(passing := np.flatnonzero((source >= 0) & unsent[source])):
        source[passing] = source[source[passing]]
    length, known = (requests[name].fill_null(0).to_numpy() for name in ("prompt_tokens", "hit_tokens"))
    length = length * ~unsent
    # A request leaves its reply in the cache too, so it reaches as far as any later one follows it.
    np.maximum.at(length, source[source >= 0], known[source >= 0])
    return PromptTree(length, known, source)


def _measured_ratio(tokens: HitTokens) -> pl.Expr:
    """Over the requests that a replay would measure."""
    return ratio(*(count.filter(pl.col("measured") & IS_REPLAYED & ~IS_BATCH) for count in tokens))


def _total_columns(duration_ns: int) -> dict[str, pl.Expr]:
    return {
        "requests": pl.len(),
        "sessions": pl.n_unique("session"),
        "requests_per_s": pl.len() * (SECOND / duration_ns) if duration_ns else pl.lit(None),
        **{name: pl.when(pl.count(name) > 0).then(pl.sum(name)) for name in ("input_tokens", "output_tokens")},
        "ideal_hit_ratio": _measured_ratio(ideal_hits("hit_tokens", "prompt_tokens")),
    }


def _totals(requests: pl.DataFrame, duration_ns: int) -> TraceTotals:
    return cast(TraceTotals, requests.select(**_total_columns(duration_ns)).row(0, named=True))


def _totals_by(requests: pl.DataFrame, column: str, duration_ns: int) -> list[NamedTotals]:
    """The largest first. Empty where no request has a value."""
    if requests[column].null_count() == requests.height:
        return []
    totals = requests.lazy().group_by(name=column).agg(**_total_columns(duration_ns)).collect()
    largest = totals.sort("requests", "name", descending=[True, False]).head(_MOST_LISTED)
    return cast(list[NamedTotals], largest.to_dicts())


def _batch_apis(requests: pl.DataFrame) -> list[BatchTotals]:
    totals = requests.group_by("api").agg(
        requests=pl.len(), mean_texts=pl.mean("texts"), mean_tokens=pl.mean("input_tokens")
    )
    return cast(list[BatchTotals], totals.sort("api").to_dicts())


def _counts(values: pl.Series) -> dict[str, int]:
    return dict(values.drop_nulls().value_counts().sort(values.name).iter_rows())


def _spread(values: pl.Series) -> Percentiles | None:
    if not len(known := values.drop_nulls().to_numpy()):
        return None
    p50, p90, p99 = np.percentile(known, [50, 90, 99]).tolist()
    least, most = known.min().item(), known.max().item()
    return {"mean": float(known.mean()), "min": least, "p50": p50, "p90": p90, "p99": p99, "max": most}


def _burstiness(gaps: pl.Series) -> float | None:
    """The gaps' standard deviation over their mean: 0 for even arrivals, and 1 for Poisson's."""
    values = gaps.to_numpy()
    return float(values.std(ddof=1) / values.mean()) if len(values) > 1 and values.any() else None


def _rate_over_time(arrival: pl.Series, duration_ns: int) -> RateOverTime:
    """Requests a second by window. The last runs to the end from half a window or more, so no sliver makes a peak."""
    duration_s = duration_ns / SECOND
    window_s = next(width for width in _WINDOWS_S if duration_s <= width * _MOST_WINDOWS)
    last = max(round(duration_s / window_s) - 1, 0)
    widths = [*[window_s] * last, max(duration_s - last * window_s, window_s / 2 if last else window_s)]
    rates = np.bincount((arrival // (window_s * SECOND)).clip(0, last)) / widths
    busiest = int(rates.argmax())
    return {
        "window_s": window_s,
        "peak": float(rates[busiest]),
        "peak_from_s": busiest * window_s,
        "peak_to_s": busiest * window_s + widths[busiest],
        "requests_per_s": rates.tolist(),
    }


def _cache(curve: LruCurve, requests: pl.DataFrame) -> CacheNeeds:
    prompt = pl.col("prompt_tokens").filter(pl.col("hit_tokens").is_not_null())
    total = requests.lazy().filter("measured").select(prompt.sum()).collect().item()
    most = max(curve.size_for(1.0) or 0, 1024)
    sizes = [1 << bits for bits in range(8, (most - 1).bit_length() + 1)] if total else []
    return {
        "distinct_tokens": curve.distinct_tokens,
        "tokens_for_share_of_ideal": {f"{share:.0%}": curve.size_for(share) for share in (0.5, 0.9, 0.99)},
        "lru": [
            {"cache_tokens": size, "hit_ratio": float(hits / total)}
            for size, hits in zip(sizes, curve.hit_tokens(sizes), strict=True)
        ],
        "bytes_per_token": None,
    }
