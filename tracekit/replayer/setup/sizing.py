"""How many workers a replay needs."""

import math
from collections.abc import Callable, Iterable

import polars as pl

from tracekit.common.cores import idle_cores
from tracekit.common.units import SECOND
from tracekit.replayer.options import ReplayOptions
from tracekit.replayer.setup.survey import Survey

# One worker holds 41,000 chunks/s on the slowest machine that was measured. This leaves it room for bursts.
WORKER_CHUNKS_PER_S = 30_000
_REQUEST_CHUNKS = 20  # what a request costs besides its chunks
_STREAM_CHUNKS_PER_S = 100  # a quick engine's pace for one stream
_MOST_RUNNING = 512  # for each --url, where all is sent at once: an engine queues the rest
_PEAK_S = 10  # a reply's chunks are spread over about this long
_LOOKS = 4  # at the cores, one of which the first worker may still be using to start
_BUSY_CORE = 0.25  # a core that is idle but for this share still serves


def expected_chunks_per_s(survey: Survey, options: ReplayOptions, servers: int) -> float:
    """At the trace's peak, if the server keeps up."""
    if not options.has_schedule:
        streams = options.concurrency or min(survey.requests, _MOST_RUNNING * servers)
        in_all = sum(kind.output_tokens for kind in survey.kinds) + _REQUEST_CHUNKS * survey.requests
        return min(_STREAM_CHUNKS_PER_S * streams, math.inf if options.loop else in_all)
    planned_s = pl.col("arrival_ns") / options.speed_factor / SECOND
    chunks = pl.col("output_tokens").fill_null(0) + _REQUEST_CHUNKS
    windows = survey.sent("arrival_ns", "output_tokens").group_by(planned_s // _PEAK_S).agg(chunks=chunks.sum())
    peak: int = windows.select(pl.max("chunks")).collect(engine="streaming").item()
    lap_s = survey.trace.duration_ns / options.speed_factor / SECOND
    return peak / (min(lap_s, _PEAK_S) if options.loop and lap_s else _PEAK_S)


def worker_count(options: ReplayOptions, chunks_per_s: float, say: Callable[[str], None], hosts: Iterable[str]) -> int:
    """The number that --workers gives, or for `auto` as many as the load needs and there are idle cores for."""
    needed = math.ceil(chunks_per_s / WORKER_CHUNKS_PER_S)
    wanted = options.worker_count or min(max(needed, 1), options.most_workers)
    if options.ray or (wanted == 1 and needed <= 1):
        return wanted
    # A server on this machine is idle now, and will need a core once the load comes.
    for_the_server = any(host in ("localhost", "::1") or host.startswith("127.") for host in hosts)
    cores = max(_cores(wanted + for_the_server) - for_the_server, 1)
    count = options.worker_count or min(wanted, cores)
    if min(count, cores) < needed:
        lack = f"{count} will run" if count < min(needed, cores) else f"this machine has idle cores for {cores}"
        say(
            f"This load may reach {chunks_per_s:,.0f} chunks/s, which can take {needed} workers, and {lack}. "
            "If the report says `behind`, use more --workers on idle cores, or --ray."
        )
    return count


def _cores(wanted: int) -> int:
    cores = 1
    for _ in range(_LOOKS):
        if cores < wanted:
            cores = max(cores, math.floor(idle_cores() + _BUSY_CORE))
    return cores
