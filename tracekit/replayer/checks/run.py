"""Reads a finished run's replies back from its chunks, judges them, and writes the results into its requests."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

from tracekit.common.errors import TracekitError
from tracekit.common.jsonio import Json
from tracekit.common.terminal import notice
from tracekit.replayer.checks.expected import Expectations, Expected
from tracekit.replayer.checks.replies import Judgement, judge
from tracekit.replayer.checks.schemas import SchemaChecker
from tracekit.replayer.worker.lengths import roomy_limit
from tracekit.run.read import Run, open_run
from tracekit.run.replies import finish_of, tools_called
from tracekit.run.write import update_requests
from tracekit.trace.read import Trace
from tracekit.wire.apis import APIS, BATCH_APIS
from tracekit.wire.reply import Reply

_CHUNKS_AT_ONCE, _REQUESTS_AT_ONCE = 500_000, 10_000
_FULL_CONTEXT_SHARE = 0.9  # near the end of the context, tracekit sets a lower limit
_RESULTS = pl.Schema(
    {"id": pl.Int64, "valid": pl.Boolean}
    | dict.fromkeys(["invalid_kind", "finish", "tool", "recorded_finish", "recorded_tool"], pl.String)
)


def check_replies(folder: Path, trace: Trace, extra_body: Json) -> None:
    run = open_run(folder)
    requests = _to_check(run, trace)
    if requests.is_empty():
        return
    expectations, schemas = Expectations(trace, extra_body), SchemaChecker()
    weight = pl.col("output_chunks").fill_null(0) + _CHUNKS_AT_ONCE // _REQUESTS_AT_ONCE
    batches = requests.group_by((weight.cum_sum() // _CHUNKS_AT_ONCE).alias("batch"), maintain_order=True)
    results = pl.concat(_check(run, batch, expectations, schemas) for _, batch in batches)
    try:
        update_requests(folder, results)
    except TracekitError as error:  # such as a full disk, which must not cost the run its report
        notice(f"The replies' checks were not stored. {error}")


def _to_check(run: Run, trace: Trace) -> pl.DataFrame:
    """A reply that was held to its recorded length is the model's only up to a place that cannot be seen."""
    was_held = pl.col("asked_output_tokens").is_not_null() & (
        (pl.col("finish") == "length") | (pl.col("output_tokens") >= pl.col("asked_output_tokens"))
    )
    rows = run.requests.with_columns(finish=finish_of(pl.col("finish_reason")))
    rows = rows.filter(
        "measured", pl.col("status") == "ok", ~pl.col("api").is_in(BATCH_APIS), ~was_held.fill_null(False)
    )
    first, span = int(trace.ids.min()), int(trace.ids.max() - trace.ids.min()) + 1
    columns = ("id", "api", "finish", "choices", "output_chunks", "input_tokens", "output_tokens")
    return (
        rows.select(*columns, "recorded_output_tokens", trace_id=(pl.col("id") - first) % span + first)
        .sort("id")
        .collect()
    )


def _check(run: Run, requests: pl.DataFrame, expectations: Expectations, schemas: SchemaChecker) -> pl.DataFrame:
    expected_of = expectations.of(requests["trace_id"])
    rows: list[dict[str, Any]] = []
    judgements: list[Judgement] = []
    for request, reply in _replies(run, requests):
        expected, calls = expected_of[request["trace_id"]], list(reply.tool_calls.values())
        was_cut = _was_cut(request, expected, run.info.target.context_tokens)
        is_refusal = bool(reply.refusal) or request["finish"] == "refusal"
        asked = Expected(expected.tools) if is_refusal else expected  # a refusal need not fit the schema
        judgements.append(judge("".join(reply.text), calls, asked, was_cut=was_cut))
        row = {"id": request["id"], **_recorded(request, expected)}
        if not was_cut:
            row["finish"] = "tool_calls" if calls and request["finish"] == "stop" else request["finish"]
            row["tool"] = tools_called(call.name for call in calls) if expected.tools or calls else None
        rows.append(row)

    answers = schemas.fit([question for judgement in judgements for question, _ in judgement.questions])
    for row, judgement in zip(rows, judgements, strict=True):
        misfits = (kind for question, kind in judgement.questions if answers[question] is False)
        row["invalid_kind"] = fault = judgement.fault or next(misfits, None)
        is_sure = judgement.is_whole and all(answers[question] for question, _ in judgement.questions)
        row["valid"] = False if fault else is_sure or None
    return pl.DataFrame(rows, _RESULTS)


def _replies(run: Run, requests: pl.DataFrame) -> Iterator[tuple[dict[str, Any], Reply]]:
    """Plain text is joined by polars, which is far quicker than decoding it again. Its API reads the rest."""
    id_, kind = pl.col("id"), pl.col("kind")
    chunks = run.chunks.filter(id_.is_between(requests["id"].min(), requests["id"].max()))
    chunks = chunks.join(requests.lazy().select("id", "choices"), on="id", maintain_order="left")
    is_refusal = pl.col("data").bin.contains(b'"refusal":"') | pl.col("data").bin.contains(b"response.refusal")
    is_plain = kind.is_in(["text", "reasoning"]) & (pl.col("choices").fill_null(1) == 1) & ~is_refusal.fill_null(False)
    needs_reader = ~is_plain & ~kind.is_in(["comment", "done", "usage"])
    gathered = chunks.select(
        "id",
        text=pl.when(is_plain, kind == "text").then("text"),
        data=pl.when(needs_reader).then("data"),
        is_whole=kind == "body",
    )
    by_request = gathered.collect(engine="streaming").group_by("id")
    pieces = by_request.agg(pl.col("text").str.join(), pl.col("data").drop_nulls(), pl.col("is_whole").any())
    for request in requests.join(pieces, on="id").iter_rows(named=True):
        reply = APIS[request["api"]].reply()
        if request["is_whole"]:
            reply.whole(b"".join(request["data"]))
        else:
            for data in request["data"]:
                reply.event("", data)
        if request["text"]:
            reply.text = [request["text"]]
        yield request, reply


def _was_cut(request: dict[str, Any], expected: Expected, context_tokens: int | None) -> bool:
    """Whether it ran into a limit that is not the server's to answer for."""
    if request["finish"] != "length":
        return False
    tokens, recorded_tokens = (
        (request[name] or 0) // (request["choices"] or 1) for name in ("output_tokens", "recorded_output_tokens")
    )
    if expected.own_limit is not None and tokens >= expected.own_limit:
        return recorded_tokens >= expected.own_limit  # the caller's limit, which counts if the recorded reply fit
    filled_context = context_tokens and (request["input_tokens"] or 0) + tokens >= _FULL_CONTEXT_SHARE * context_tokens
    return bool(tokens >= roomy_limit(recorded_tokens) or filled_context)


def _recorded(request: dict[str, Any], expected: Expected) -> dict[str, str | None]:
    """A trace has no finish reason, but its reply and length show which it was."""
    if (calls := expected.recorded_calls) is None:
        return {}
    at_limit = expected.own_limit is not None and (request["recorded_output_tokens"] or 0) >= expected.own_limit
    return {
        "recorded_finish": "length" if at_limit else "tool_calls" if calls else "stop",
        "recorded_tool": tools_called(calls) if expected.tools or calls else None,
    }
