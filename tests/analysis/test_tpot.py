"""Every server here makes a token each 10 ms, and shows them in its own way."""

from typing import NamedTuple

import polars as pl
import pytest

import tracekit
from testbed.queues import frame, requests, write_run


class Event(NamedTuple):
    ms: float
    kind: str = "text"
    text: str = " word"
    tokens: int | None = None


def words(count, start_ms=0, each=1, **fields):
    return [Event(start_ms + 10 * each * at, text=" word" * each, **fields) for at in range(count)]


def finish(ms, **fields):
    return [Event(ms, "empty", "", **fields)]


def in_bunches(size, count=30):
    return [Event(10 * min((at // size + 1) * size, count)) for at in range(count)]


def stored(folder, events, output_tokens, end_ms=None, **columns):
    chunks = pl.DataFrame(events, schema_overrides={"ms": pl.Float64, "tokens": pl.Int64})
    chunks = chunks.with_columns(id=0, seq=pl.int_range(pl.len()), at_ns=((pl.col("ms") + 100) * 1e6).cast(pl.Int64))
    output = chunks.filter(pl.col("kind") != "empty").with_columns(gap_ns=pl.col("at_ns").diff())
    row = requests(
        [0],
        [output["at_ns"][0] / 1e9],
        [((end_ms or events[-1].ms) + 100) / 1e3],
        first_answer_ns=output.filter(pl.col("kind") != "reasoning")["at_ns"][0],
        last_token_ns=output["at_ns"][-1],
        output_tokens=output_tokens,
        output_chunks=output.height,
        longest_stall_ns=output["gap_ns"].max(),
        **columns,
    )
    return write_run(folder, row, frame("chunks", chunks.join(output.select("seq", "gap_ns"), on="seq", how="left")))


SUMMARY = [Event(at, "reasoning") for at in range(0, 3000, 300)]
COUNTED_CALL = [Event(0, "tool", "f", 9), *words(10, 10, kind="tool", tokens=1), *finish(130, tokens=3)]
STREAMS = {
    "a token a chunk": (words(20), 20, {}),
    "an end-of-text token": (words(5) + finish(50), 6, {}),
    "an end-of-text token, and usage long after": (words(5) + finish(50), 6, {"end_ms": 900}),
    "a mark before the text and one after": (words(10) + finish(100), 12, {}),
    "two tokens in one chunk": ([*words(3), *words(3, 40)], 7, {}),
    "forced tokens that are stripped": (words(40) + finish(1990), 200, {"first_chunk_tokens": 5}),
    "three tokens a chunk": (words(10, each=3), 30, {"first_chunk_tokens": 3}),
    "three a chunk, and usage long after": (
        words(10, each=3) + finish(270),
        30,
        {"first_chunk_tokens": 3, "end_ms": 900},
    ),
    "three chunks a step": (in_bunches(3), 30, {}),
    "hidden reasoning": (words(40), 340, {"hidden_tokens": 300}),
    "a summary of reasoning": (SUMMARY + words(40, 3000), 340, {"hidden_tokens": 300}),
    "a summary, in an older run": (SUMMARY + words(40, 3000), 340, {"hidden_tokens": 0, "reasoning_tokens": 300}),
    "reasoning in full": (words(30, kind="reasoning") + words(10, 300), 40, {"reasoning_tokens": 30}),
    "a tool call with running usage": (COUNTED_CALL, 22, {"first_chunk_tokens": 9}),
}
UNKNOWN = {
    "reasoning that the usage does not name": (words(40), 340, {"first_chunk_tokens": 8}),
    "a little of such reasoning": (words(40), 60, {}),
    "a short tool call without running usage": (words(11, kind="tool") + finish(100), 22, {}),
    "three a chunk, then a long silence": (words(10, each=3) + finish(600), 50, {"first_chunk_tokens": 5}),
    "one chunk": (words(1, each=30), 30, {"first_chunk_tokens": 30}),
    "flushed ten at a time": (in_bunches(10), 30, {}),
    "flushed at the end": (in_bunches(999), 30, {}),
}


@pytest.mark.parametrize("name", STREAMS)
def test_tpot_is_the_engines_pace(tmp_path, name):
    events, output_tokens, columns = STREAMS[name]
    run = tracekit.load_run(stored(tmp_path / "run", events, output_tokens, **columns))
    assert run.requests.select(run.metrics.tpot_ms()).collect().item() == pytest.approx(10)


@pytest.mark.parametrize("name", UNKNOWN)
def test_tpot_that_the_stream_does_not_show_is_unknown_and_noted_and_meets_no_slo(tmp_path, name):
    events, output_tokens, columns = UNKNOWN[name]
    report = tracekit.report(stored(tmp_path / "run", events, output_tokens, **columns), slo="tpot_p50<1s").figures
    assert (report["tpot_ms"]["p50"], report["slos"][0]["met"]) == (None, False)
    assert ("buffered" if name.startswith("flushed") else "tpot_unknown") in [note["kind"] for note in report["notes"]]


def test_a_buffered_streams_gaps_meet_no_slo(tmp_path):
    run = stored(tmp_path / "run", in_bunches(999), 30)
    report = tracekit.report(run, slo=["itl_p50<1s", "itl_mean<1s", "itl<1s"]).figures
    assert [(slo["met"], slo["unknown"]) for slo in report["slos"]] == [(False, 1)] * 3


def test_a_reply_of_one_token_has_no_tpot_to_miss(tmp_path):
    rows = requests([0, 1], [0.1, 1.1], [0.2, 1.11], output_tokens=[11, 2], output_chunks=[11, 1])
    assert tracekit.report(write_run(tmp_path / "run", rows), slo="tpot<11ms").exit_status == 0
