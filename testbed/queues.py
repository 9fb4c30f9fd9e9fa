"""Servers of known capacity in virtual time, and the runs that a replay against them would log."""

import heapq

import numpy as np
import polars as pl

from tracekit.run.schema import TABLES, RunInfo, TargetInfo, TraceInfo
from tracekit.run.write import RunWriter

SCHEMAS = {name: pl.DataFrame(schema.empty_table()).schema for name, schema in TABLES.items()}


def frame(table, rows):
    """All of a table's columns, null where `rows` has none."""
    rows = pl.DataFrame(rows)
    return rows.select(pl.col(name) if name in rows else pl.lit(None).alias(name) for name in SCHEMAS[table]).cast(
        dict(SCHEMAS[table])
    )


def requests(due, first, end, **columns):
    """Requests that were sent when due and are ok, from times in seconds. `columns` replace any others."""
    due, first, end = (
        pl.Series(np.round(np.asarray(times, float) * 1e9)).cast(pl.Int64) for times in (due, first, end)
    )
    times = dict.fromkeys(["arrival_ns", "planned_ns", "due_ns", "released_ns", "sent_ns"], due)
    times |= {"first_token_ns": first, "first_answer_ns": first, "last_token_ns": end, "end_ns": end}
    usual = {"turn": 1, "measured": True, "status": "ok", "tokens_source": "server", "first_chunk_tokens": 1}
    usual |= {"input_tokens": 100, "output_tokens": 11, "output_chunks": 11, "flagged": False, "merged_chunks": 0}
    rows = pl.DataFrame(times).with_row_index("id").with_columns(session=pl.format("s{}", "id"))
    for name, value in (usual | columns).items():
        is_many = isinstance(value, list | np.ndarray)
        rows = rows.with_columns(
            (pl.Series(value) if is_many else value if isinstance(value, pl.Expr) else pl.lit(value)).alias(name)
        )
    return frame("requests", rows)


def slots(due, service, count=1, **columns):
    """First come, first served by `count` slots. The first token comes a fifth of the way through the service."""
    service = np.broadcast_to(service, len(due))
    free, starts = [0.0] * count, []
    for at, work in zip(due.tolist(), service.tolist(), strict=True):
        starts.append(max(at, free[0]))
        heapq.heapreplace(free, starts[-1] + work)
    return requests(due, starts + 0.2 * service, starts + service, **columns)


def batching(due, tokens, step=0.01, step_per_request=0.001):
    """No queue: all decode together, and a step slows with the batch. It tops out at 1 / step_per_request tokens/s."""
    now = progress = 0.0
    running, ends = [], np.zeros(len(due))
    for index, at in enumerate([*due.tolist(), np.inf]):
        while running:
            pace = step + step_per_request * len(running)
            if now + (running[0][0] - progress) * pace > at:
                progress += (at - now) / pace
                break
            now += (running[0][0] - progress) * pace
            progress, done = heapq.heappop(running)
            ends[done] = now
        if index < len(due):
            now = at
            heapq.heappush(running, (progress + tokens[index], index))
    return requests(due, due + step / 2, ends, output_tokens=tokens, output_chunks=tokens)


def closed_loop(starts, turns, think, service, count=1, recorded_service=None):
    """Sessions whose next turn is due `think` after a reply, on `count` slots."""
    period = think + (service if recorded_service is None else recorded_service)
    free, rows = [0.0] * count, []
    waiting = [(start, session, 1) for session, start in enumerate(starts)]
    heapq.heapify(waiting)
    while waiting:
        due, session, turn = heapq.heappop(waiting)
        began = max(due, free[0])
        heapq.heapreplace(free, began + service)
        planned = round((starts[session] + (turn - 1) * period) * 1e9)
        rows.append((due, began + 0.2 * service, began + service, f"s{session}", turn, planned))
        if turn < turns:
            heapq.heappush(waiting, (began + service + think, session, turn + 1))
    due, first, end, session, turn, planned = map(list, zip(*rows, strict=True))
    return requests(due, first, end, session=session, turn=turn, planned_ns=planned, arrival_ns=planned)


def poisson(rng, rate, count=2000):
    return rng.exponential(1 / rate, count).cumsum()


def even_chunks(rows, text="word"):
    """Each request's output chunks, evenly spaced from its first token to its last."""
    gap = (pl.col("last_token_ns") - pl.col("first_token_ns")) // (pl.col("output_chunks") - 1).clip(1)
    chunks = rows.drop_nulls("first_token_ns").select(
        "id", "first_token_ns", gap=gap, seq=pl.int_ranges("output_chunks")
    )
    at = pl.col("first_token_ns") + pl.col("seq") * pl.col("gap")
    gaps = pl.when(pl.col("seq") > 0).then("gap")
    chunks = chunks.explode("seq").with_columns(at_ns=at, read_ns=at + 50_000, gap_ns=gaps)
    return frame("chunks", chunks.with_columns(kind=pl.lit("text"), text=pl.lit(text)))


def write_run(folder, rows, chunks=None, server=None, *, options=None, target=None, **info):
    info = {
        "ended": "complete",
        "trace": TraceInfo(name="trace.parquet", digest="0", requests=len(rows), duration_ns=0),
    } | info
    options = {"mode": "open", "speed": 1.0, "scale": 1.0, "concurrency": None} | (options or {})
    writer = RunWriter(
        folder, RunInfo(options=options, target=TargetInfo(urls=["http://gpu:8000"], **target or {}), **info)
    )
    tables = {"requests": rows, "chunks": even_chunks(rows) if chunks is None else chunks, "server": server}
    for name, table in tables.items():
        if table is not None:
            writer.write_table(name, frame(name, table).to_arrow().cast(TABLES[name]))
    return folder
