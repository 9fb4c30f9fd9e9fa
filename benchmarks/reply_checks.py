"""The time that checking 100,000 replies takes: a third each of tool calls, structured output and plain text.

python -m benchmarks.reply_checks [--replies N]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from testbed import queues
from tracekit.replayer.checks.run import check_replies
from tracekit.run.read import open_run
from tracekit.trace.read import Trace

CHUNKS = 40  # in each reply
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": f"tool_{n}", "parameters": SCHEMA}} for n in range(20)]
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}}


def write(folder, count):
    number, seq = pl.col("id"), pl.col("seq")
    calls, is_structured = number % 3 == 0, number % 3 == 1
    trace = pl.select(id=pl.int_range(count)).with_columns(
        arrival_ns=number,
        input_tokens=100,
        output_tokens=CHUNKS,
        added=pl.lit([{"role": "user", "json": '{"role":"user","content":"Hello"}'}]),
        tools=pl.when(calls).then(pl.lit(json.dumps(TOOLS))),
        options=pl.when(is_structured).then(pl.lit(json.dumps(FORMAT))).otherwise(pl.lit("{}")),
        reply=pl.lit('[{"role":"assistant","content":"Hi"}]'),
    )
    word = pl.format(" w{}", number + seq)
    text = pl.when(seq == 0).then(pl.lit('{"text":"')).when(seq == CHUNKS - 1).then(pl.lit('"}')).otherwise(word)
    function = pl.struct(name=pl.when(seq == 0).then(pl.lit("tool_7")), arguments=text).struct.json_encode()
    delta = pl.when(calls).then('{"tool_calls":[{"index":0,"function":' + function + "}]}")
    delta = delta.otherwise(pl.struct(content=text).struct.json_encode())
    chunks = trace.select("id", seq=pl.int_ranges(CHUNKS)).explode("seq")
    chunks = chunks.with_columns(
        kind=pl.when(calls).then(pl.lit("tool")).otherwise(pl.lit("text")),
        text=text,
        data='{"id":"chatcmpl-1","object":"chat.completion.chunk","choices":[{"index":0,"delta":' + delta + "}]}",
    )
    times = np.arange(count) / 100
    requests = queues.requests(times, times + 0.1, times + 1, api="chat", finish_reason="stop", output_chunks=CHUNKS)
    trace.write_parquet(folder / "trace.parquet")
    queues.write_run(folder / "run", requests, chunks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replies", type=int, default=100_000)
    count = parser.parse_args().replies
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write(folder, count)
        began, began_cpu = time.perf_counter(), time.process_time()
        check_replies(folder / "run", Trace(folder / "trace.parquet"), {})
        seconds, cpu = time.perf_counter() - began, time.process_time() - began_cpu
        valid = open_run(folder / "run").requests.select(pl.sum("valid")).collect().item()
    print(f"{count:,} replies of {CHUNKS} chunks in {seconds:.1f} s ({cpu:.1f} s of CPU here); {valid:,} are valid")


if __name__ == "__main__":
    main()
