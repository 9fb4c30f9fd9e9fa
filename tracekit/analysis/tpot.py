"""Time per output token, right or unknown.

A server counts tokens that never show in the stream: the end-of-text token, tokens forced past it, tool-call markup
and hidden reasoning. And a chunk may hold several tokens, or a gateway may hold chunks back. So dividing the stream's
time by the server's count can be several times too low. Most replies have one token a chunk and need only their row
of `requests`. The chunk log settles the others.
"""

import polars as pl

from tracekit.common.units import MS
from tracekit.wire.reply import OUTPUT_KINDS

STREAM_COLUMNS = pl.Schema({"tpot_ns": pl.Float64, "buffered": pl.Boolean})

# No engine steps this fast, so chunks that are closer than this left the server, or a gateway, together.
_TOGETHER_NS = MS // 4
# Speculative decoding sends two or three chunks together. Four or more on average is a buffer being flushed.
_BUFFERED_SHARE = 0.75
_LEAST_BUFFERED_GAPS = 3  # a tool call's name and arguments often come together without any buffer
_ONE_TOKEN_A_CHUNK = 1.25  # up to this many on average, since a parser or a split character merges a few
_MOST_MARKS = 2  # tokens that no reply shows: one that ends the reasoning, and one that ends the text
_SLIGHT = 0.1  # of a stream's time: whether tokens were made in it or not, TPOT moves by no more than this
_LEAST_BYTES_A_TOKEN = 2  # prose has four or five and code three, so with fewer, much was never shown
_LEAST_BYTES_A_PACKED_CHUNK = 6  # a shorter chunk looks like one token
_SHORT_TOOL_CALL = 200  # tokens; in a shorter reply, the markup before the tool's name is over a tenth of it

_CHOICES = pl.col("choices").fill_null(1)
_SHOWN_TOKENS = (pl.col("output_tokens") - pl.col("hidden_tokens").fill_null(0)) / _CHOICES  # of one choice


def tpot_ns() -> pl.Expr:
    """The column that `stream_columns` made. Rows that have no chunk log, such as a trace's, get the plain quotient."""
    later_tokens = _SHOWN_TOKENS - pl.col("first_chunk_tokens")
    is_known = (later_tokens > 0) & pl.col("output_chunks").ne_missing(1)
    quotient = pl.when(is_known).then((pl.col("last_token_ns") - pl.col("first_token_ns")) / later_tokens)
    return pl.when(_or_null("buffered").is_null()).then(quotient).otherwise(_or_null("tpot_ns"))


def is_buffered() -> pl.Expr:
    return _or_null("buffered").cast(pl.Boolean).fill_null(False).alias("buffered")


def has_later_tokens() -> pl.Expr:
    """False for a reply of one token, with or without the end-of-text token. It has no TPOT and no gaps."""
    return (_SHOWN_TOKENS > 2) | (pl.col("output_chunks") > _CHOICES)


def _or_null(column: str) -> pl.Expr:
    """The column, or nulls in a frame without it: a pattern that matches no column is no error."""
    return pl.coalesce(pl.col(f"^{column}$"), pl.repeat(None, pl.len()))


def stream_columns(requests: pl.DataFrame, chunks: pl.LazyFrame) -> pl.DataFrame:
    """`id` and STREAM_COLUMNS for each request."""
    together = chunks.filter(pl.col("gap_ns") < _TOGETHER_NS).group_by("id").agg(together=pl.len())
    rows = _with_start(requests).join(together.collect(engine="streaming"), on="id", how="left")
    unseen_tokens = _SHOWN_TOKENS - pl.col("output_chunks") / _CHOICES
    is_odd = pl.col("together").is_not_null() | (unseen_tokens > 1) | (pl.col("hidden_tokens") > 0)
    rows = rows.join(_read_streams(rows.filter(is_odd), chunks), on="id", how="left")
    rows = _with_pace(rows)

    gaps = pl.col("output_chunks") - _CHOICES
    is_bunched = (pl.col("together") >= _BUFFERED_SHARE * gaps).fill_null(False)
    return rows.select(
        "id",
        tpot_ns=pl.when(is_bunched)
        .then(None)
        .when(_has_running_usage())
        .then(_by_running_usage())
        .when(~_may_have_begun_unseen())
        .then("pace_ns"),
        buffered=is_bunched & (gaps >= _LEAST_BUFFERED_GAPS),
    )


def _with_start(requests: pl.DataFrame) -> pl.DataFrame:
    """Hidden reasoning may go on behind a summary of it, so a reply that has some is timed from its answer."""
    reasoning, output = pl.col("reasoning_tokens"), pl.col("output_tokens")
    reasons_first = pl.col("first_answer_ns") > pl.col("first_token_ns")
    # Older runs logged no hidden tokens where a summary was streamed.
    may_be_summary = reasons_first & (reasoning < output) & (output > _ONE_TOKEN_A_CHUNK * pl.col("output_chunks"))
    hidden = pl.max_horizontal("hidden_tokens", pl.when(may_be_summary).then(reasoning), 0)
    start_ns = pl.when(pl.col("hidden_tokens") > 0).then("first_answer_ns").otherwise("first_token_ns")
    return requests.with_columns(hidden_tokens=hidden).with_columns(start_ns=start_ns)


def _read_streams(requests: pl.DataFrame, chunks: pl.LazyFrame) -> pl.DataFrame:
    """What the chunk log says of each of these requests."""
    kind, at_ns = pl.col("kind"), pl.col("at_ns")
    is_timed = kind.is_in(OUTPUT_KINDS) & ~((kind == "reasoning") & (pl.col("hidden_tokens") > 0))
    is_first = at_ns < pl.col("start_ns") + _TOGETHER_NS
    if requests.is_empty():
        chunks = chunks.clear()  # as for most runs, which are then spared a second reading of the log
    chunks = chunks.filter(pl.col("id").is_in(requests["id"].implode()))  # so that other rows' text is not decoded
    streams = chunks.join(requests.lazy().select("id", "start_ns", "hidden_tokens"), on="id").group_by("id")
    return streams.agg(
        timed_chunks=is_timed.sum(),
        first_chunks=(is_timed & is_first).sum(),
        opens_with_tool=((kind == "tool") & is_first).any(),
        text_bytes=pl.when(is_timed).then(pl.col("text").str.len_bytes()).sum(),
        # The frame with the finish reason. Usage and [DONE] can come long after it.
        finish_ns=pl.when(kind == "empty").then(at_ns).max(),
        counted_chunks=(is_timed & pl.col("tokens").is_not_null()).sum(),
        counted_tokens=pl.sum("tokens"),
        later_counted_tokens=pl.when(~is_first).then("tokens").sum(),
        last_counted_ns=pl.when(pl.col("tokens") > 0).then(at_ns).max(),
    ).collect(engine="streaming")


def _with_pace(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds `pace_ns`: the time per token that the final count allows, and `chunk_gap_ns`.

    Tokens that no chunk accounts for were either packed into the chunks, or made unseen in the tail after the last
    one. For example, 40 chunks 5 ms apart with a count of 200 tokens give 1 ms a token if the reply then ends, and
    5 ms if it ends 0.8 s later.
    """
    last_ns, finish_ns = pl.col("last_token_ns"), pl.col("finish_ns")
    first_chunks = (pl.col("first_chunks") / _CHOICES).fill_null(1).clip(1)
    rows = rows.with_columns(
        streamed_ns=last_ns - pl.col("start_ns"),
        tail_ns=pl.when(finish_ns >= last_ns).then(finish_ns).otherwise("end_ns") - last_ns,
        later_tokens=_SHOWN_TOKENS - pl.col("first_chunk_tokens") * first_chunks,
        later_chunks=pl.coalesce("timed_chunks", "output_chunks") / _CHOICES - first_chunks,
    )
    streamed_ns, tail_ns, tokens = pl.col("streamed_ns"), pl.col("tail_ns"), pl.col("later_tokens")
    rows = rows.with_columns(
        packed_ns=streamed_ns / tokens,
        with_tail_ns=(streamed_ns + tail_ns) / tokens,
        chunk_gap_ns=streamed_ns / pl.coalesce("later_chunks", tokens),
    )
    packed_ns, with_tail_ns, chunk_gap_ns = pl.col("packed_ns"), pl.col("with_tail_ns"), pl.col("chunk_gap_ns")
    steps_in_tail = (tail_ns / chunk_gap_ns + 0.5).floor()
    is_even = pl.col("longest_stall_ns") < 1.5 * chunk_gap_ns  # so no step passed unseen between two chunks
    pace_ns = (
        pl.when((tokens <= 0) | (pl.col("later_chunks") <= 0) | (streamed_ns <= 0))
        .then(None)
        .when((tokens - pl.col("later_chunks")).is_between(0, _MOST_MARKS) & is_even)
        .then(chunk_gap_ns)
        .when(steps_in_tail == 0)
        .then(packed_ns)
        .when(chunk_gap_ns <= _ONE_TOKEN_A_CHUNK * with_tail_ns)
        .then(chunk_gap_ns.clip(packed_ns, with_tail_ns))
        .when((steps_in_tail == 1) | (tail_ns <= _SLIGHT * streamed_ns))
        .then(with_tail_ns)
    )
    return rows.with_columns(pace_ns=pace_ns)


def _may_have_begun_unseen() -> pl.Expr:
    """Tokens that seem packed into the chunks may instead have been made before the first of them."""
    seems_packed = pl.col("chunk_gap_ns") > _ONE_TOKEN_A_CHUNK * pl.col("pace_ns")
    text_bytes = pl.col("text_bytes") / _CHOICES
    least_bytes = pl.max_horizontal(
        _LEAST_BYTES_A_TOKEN * _SHOWN_TOKENS, _LEAST_BYTES_A_PACKED_CHUNK * pl.col("timed_chunks") / _CHOICES
    )
    has_too_little_text = (text_bytes > 0) & (text_bytes < least_bytes)
    is_short_tool_call = pl.col("opens_with_tool") & (_SHOWN_TOKENS < _SHORT_TOOL_CALL)
    return (seems_packed & (has_too_little_text | is_short_tool_call)).fill_null(False)


def _has_running_usage() -> pl.Expr:
    """Some APIs count only in their first frame and their last, which says nothing of the time between."""
    counts_as_it_goes = pl.col("counted_chunks") > pl.max_horizontal(1, pl.col("output_chunks") / 2)
    return counts_as_it_goes & (pl.col("counted_tokens") == pl.col("output_tokens"))


def _by_running_usage() -> pl.Expr:
    tokens = pl.col("later_counted_tokens")
    return pl.when(tokens > 0).then((pl.col("last_counted_ns") - pl.col("start_ns")) / tokens)
