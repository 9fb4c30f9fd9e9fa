"""The simulator's engine in virtual time, logged token by token as a replay would, with the truth beside it."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from testbed import queues
from tracekit.common.units import MS, SECOND, US
from tracekit.sim.engine import Engine, Job
from tracekit.sim.spec import Hardware

_WRITE_NS = 60 * US  # between two chunks of one step


@dataclass(frozen=True)
class Served:
    requests: pl.DataFrame
    chunks: pl.DataFrame
    steps: pl.DataFrame  # the true ones
    replica: list[str]  # the true one of each request

    def write(self, folder, server=None, **info):
        return queues.write_run(folder, self.requests, self.chunks, server, **info)


def serve(traffic, *, replica=0, slow=None, pauses=(), jitter_ms=0.0, delay_ms=2, seed=0, **hardware):
    """Serve rows of `arrival_ns`, `input_tokens`, `output_tokens`, and perhaps the cached and ideal cached tokens.

    `replica` has each request's. `slow(replica, at_s)` is a factor on a step's time. A pause is (from_s, for_s), on
    replica 0. Each chunk takes up to `jitter_ms` longer on its way.
    """
    rng = np.random.default_rng(seed)
    absent = [name for name in ("cached_tokens", "ideal_cached_tokens") if name not in traffic]
    rows = traffic.sort("arrival_ns").with_row_index("id").with_columns(pl.lit(0).alias(name) for name in absent)
    rows = rows.with_columns(replica=np.broadcast_to(replica, rows.height))
    spec = Hardware(**{"decode_speed": 50, "prefill_speed": 15_000} | hardware).spec()
    ticks, steps = [], []
    for (number,), own in rows.group_by("replica", maintain_order=True):

        def length_ns(planned_ns, now_ns, number=number):
            ns = planned_ns * rng.normal(1, 0.01) * (slow(number, now_ns / SECOND) if slow else 1)
            held = [for_s for from_s, for_s in pauses if number == 0 and now_ns <= from_s * SECOND < now_ns + ns]
            return round(ns + sum(held) * SECOND)

        for end_ns, step, ids in _run(Engine(spec), own, length_ns):
            steps.append((str(number), end_ns, step.decodes, step.context_tokens, step.prefill_tokens))
            ticks += ((request, end_ns + place * _WRITE_NS) for place, request in enumerate(ids))
    chunks = pl.DataFrame(ticks, ["id", "at_ns"], orient="row")
    late_ns = (delay_ms + jitter_ms * rng.random(chunks.height)) * MS
    chunks = chunks.with_columns(pl.col("at_ns") + late_ns.astype(np.int64)).sort("at_ns")
    true_steps = pl.DataFrame(steps, ["replica", "end_ns", "decodes", "context_tokens", "prefill_tokens"], orient="row")
    return Served(*logged(rows, chunks), true_steps, rows["replica"].cast(pl.String).to_list())


def _run(engine, rows, length_ns):
    """Yields each step's end, the step, and the requests that it gave a token."""
    coming = rows.select("id", "arrival_ns", "input_tokens", "output_tokens", "cached_tokens").rows()[::-1]
    ids, now_ns = {}, 0
    while coming or engine.busy:
        if not engine.busy:
            now_ns = max(now_ns, coming[-1][1])
        while coming and coming[-1][1] <= now_ns:
            request, _, prompt, reply, cached = coming.pop()
            ids[job := Job(prompt, reply, known_hit=cached)] = request
            engine.add(job)
        step = engine.begin(1)
        now_ns += length_ns(step.duration_ns(1), now_ns)
        yield now_ns, step, [ids[job] for job in engine.finish_step()]


def logged(rows, chunks):
    """The requests and chunks tables, from the traffic's rows and each chunk's `id`, `at_ns` and perhaps `tokens`."""
    times = chunks.group_by("id").agg(first=pl.min("at_ns"), last=pl.max("at_ns"), output_chunks=pl.len()).sort("id")
    counts = ("input_tokens", "output_tokens", "cached_tokens", "ideal_cached_tokens")
    requests = queues.requests(
        *(column / SECOND for column in (rows["arrival_ns"], times["first"], times["last"])),
        **{name: rows[name].to_numpy() for name in counts},
        asked_input_tokens=rows["input_tokens"].to_numpy(),
        output_chunks=times["output_chunks"].to_numpy(),
        url="http://gpu:8000",
    )
    chunks = chunks.with_columns(
        seq=pl.int_range(pl.len()).over("id"),
        read_ns="at_ns",
        gap_ns=pl.col("at_ns").diff().over("id"),
        kind=pl.lit("text"),
        text=pl.lit(" word"),
        tokens=pl.col("tokens") if "tokens" in chunks else 1,
    )
    return requests, queues.frame("chunks", chunks)


def share_on_right_replica(found, true):
    """Under the best pairing of the names that were found with the true ones."""
    from scipy.optimize import linear_sum_assignment

    pairs = pl.DataFrame({"found": found, "true": true}).drop_nulls()
    counts = pairs.group_by("found", "true").len().pivot("true", index="found").drop("found").fill_null(0).to_numpy()
    return counts[linear_sum_assignment(counts, maximize=True)].sum() / len(true)
