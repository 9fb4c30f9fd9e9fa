"""Writes a simulation as a run's tables. Each token's time is worked out only here, many at once."""

from collections.abc import Iterator

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tracekit.run.schema import CHUNKS, REQUESTS
from tracekit.run.write import RunWriter
from tracekit.sim.virtual.simulate import Simulation

_CHUNKS_IN_A_PART = 1 << 20

Ints = NDArray[np.int64]


def write_tables(simulation: Simulation, writer: RunWriter) -> None:
    stalls = [pl.DataFrame(schema={"id": pl.Int64, "longest_stall_ns": pl.Int64})]
    for number in range(len(simulation.engines)):
        steps = simulation.steps.filter(pl.col("replica") == number, pl.col("decodes") > 0)
        step_ends_ns = _step_ends_ns(steps)
        for spans in _in_parts(simulation.spans.filter(replica=number).sort("id", "seq")):
            chunks, longest_gaps = _chunks(spans, step_ends_ns)
            writer.write_part("chunks", _parquet(chunks))
            stalls.append(longest_gaps)
    requests = simulation.requests.drop("longest_stall_ns").join(pl.concat(stalls), "id", "left", maintain_order="left")
    writer.write_table("requests", requests.select(REQUESTS.names).to_arrow().cast(REQUESTS))


def _parquet(chunks: pa.Table) -> bytes:
    """Stored as differences, the numbers are smaller, and quicker to write."""
    numbers = {field.name: "DELTA_BINARY_PACKED" for field in CHUNKS if pa.types.is_integer(field.type)}
    buffer = pa.BufferOutputStream()
    pq.write_table(
        chunks, buffer, use_dictionary=["kind"], column_encoding=numbers, write_statistics=["id"], store_schema=False
    )
    return bytes(buffer.getvalue())


def _in_parts(spans: pl.DataFrame) -> Iterator[pl.DataFrame]:
    part = (pl.col("tokens").cum_sum() // _CHUNKS_IN_A_PART).alias("part")
    yield from spans.with_columns(part).with_columns(pl.col("part").min().over("id")).partition_by("part")


def _places(counts: Ints) -> Ints:
    """0, 1, 0, 1, 2 for counts of 2 and 3."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))


def _step_ends_ns(steps: pl.DataFrame) -> Ints:
    """At n, when the engine's nth decode step ended."""
    counts = steps["count"].to_numpy().astype(np.int64)
    start_ns, first_ns, growth_ns = (np.repeat(steps[name], counts) for name in ("start_ns", "first_ns", "growth_ns"))
    done = _places(counts) + 1
    ends_ns = start_ns + np.round(done * first_ns + growth_ns * done * (done - 1) / 2)
    return np.concatenate([[0], ends_ns]).astype(np.int64)


def _chunks(spans: pl.DataFrame, step_ends_ns: Ints) -> tuple[pa.Table, pl.DataFrame]:
    """A chunk for each token, and each request's longest gap."""
    counts = spans["tokens"].to_numpy()
    place = _places(counts)
    at_ns = step_ends_ns[np.repeat(spans["decode_step"].to_numpy(), counts) + place]
    at_ns[place == 0] = spans["first_ns"].to_numpy()
    ids, seq = np.repeat(spans["id"].to_numpy(), counts), np.repeat(spans["seq"].to_numpy(), counts) + place
    is_first = seq == 0
    gap_ns = np.diff(at_ns, prepend=0) * ~is_first
    known = {
        "id": ids,
        "seq": seq,
        "at_ns": at_ns,
        "read_ns": at_ns,
        "gap_ns": pa.array(gap_ns, mask=is_first),
        "kind": pa.repeat("text", len(ids)),
        "tokens": np.ones(len(ids), np.int64),
    }
    columns = [known[field.name] if field.name in known else pa.nulls(len(ids), field.type) for field in CHUNKS]
    firsts = np.flatnonzero(is_first)
    longest = pl.DataFrame({"id": ids[firsts], "longest_stall_ns": np.maximum.reduceat(gap_ns, firsts)})
    return pa.table(columns, schema=CHUNKS), longest.filter(pl.col("longest_stall_ns") > 0)
