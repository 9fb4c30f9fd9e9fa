"""What a run shows of each of its engines."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from tracekit.analysis.steps.arrays import Flags, Ints
from tracekit.analysis.steps.bunches import Batches
from tracekit.analysis.steps.find import Replica, find_steps, sent_requests
from tracekit.common.errors import InputError
from tracekit.run.read import Run

_MOST_REQUESTS = 20_000  # of a run; more would add time and nothing else


@dataclass(frozen=True)
class ObservedEngine:
    """One engine in one run."""

    run: Run
    batches: Batches
    requests: pl.DataFrame  # one row for each of `batches.stays`
    is_whole: Flags  # for each step: no request that may have been in it was left out
    concurrency: int | None  # that the run held this engine at
    is_closed_loop: bool
    full_steps: Ints  # roughly, the tokens of the steps that had a chunk of a prompt and did not end it

    @property
    def is_return(self) -> Flags:
        """For each stay: its request had been preempted."""
        return self.batches.stays.tokens_before > 0

    def column(self, name: str) -> Ints:
        return self.requests[name].to_numpy()


def observe(run: Run) -> list[ObservedEngine]:
    recording, requests = run.info.recording, sent_requests(run)
    if recording and recording.sample < 1:
        raise InputError(
            f"{run.path} has only a sample of the sessions, so its batches are too small. Record them all."
        )
    from_ns, to_ns = _busiest_window(requests)
    steps = find_steps(run, requests.filter(pl.col("end_ns") >= from_ns, pl.col("sent_ns") <= to_ns))
    if steps.hidden:
        raise InputError(
            f"{run.path} does not show its engine's steps: {steps.hidden}."
            " Fit a run that streams from the engine itself."
        )
    requests = _with_cached_tokens(steps.requests.with_columns(input_tokens=steps.streams.input_tokens))
    if recording:  # at its ends, the engine also served requests that the run lacks
        from_ns, to_ns = max(from_ns, recording.whole_from_ns), min(to_ns, recording.whole_to_ns or to_ns)
    options = run.info.options
    return [
        ObservedEngine(
            run=run,
            batches=replica.batches,
            requests=requests[replica.batches.stays.request],
            is_whole=(replica.batches.end_ns >= from_ns) & (replica.batches.end_ns <= to_ns),
            concurrency=options.get("concurrency") if len(steps.replicas) == 1 else None,
            is_closed_loop=options.get("mode") != "open",
            full_steps=_full_steps(replica),
        )
        for replica in steps.replicas
    ]


def _full_steps(replica: Replica) -> Ints:
    ends_a_prefill = pl.col("step").is_in(replica.batches.stays.first_step)
    steps = replica.frame().filter(pl.col("decodes") > 0, pl.col("prefill_tokens") > 0, ~ends_a_prefill)
    return (steps["decodes"] + steps["prefill_tokens"]).to_numpy()


def _busiest_window(requests: pl.DataFrame) -> tuple[int, int]:
    sent_ns = np.sort(requests["sent_ns"].to_numpy())
    if len(sent_ns) <= _MOST_REQUESTS:
        return np.iinfo(np.int64).min, np.iinfo(np.int64).max
    first = int(np.argmin(sent_ns[_MOST_REQUESTS:] - sent_ns[:-_MOST_REQUESTS]))
    return int(sent_ns[first]), int(sent_ns[first + _MOST_REQUESTS])


def _with_cached_tokens(requests: pl.DataFrame) -> pl.DataFrame:
    """`ideal` is what an endless cache would have held, in the server's tokens. `cached` is null if unknown."""
    prompt = pl.col("input_tokens")
    ideal = pl.col("ideal_cached_tokens") * prompt // pl.col("asked_input_tokens").clip(1)
    # Some servers leave the count out when it is 0.
    cached = pl.when(pl.col("cached_tokens").count() > 0).then(pl.col("cached_tokens").fill_null(0))
    most = (prompt - 1).clip(0)
    return requests.with_columns(ideal=ideal.fill_null(0).clip(0, most), cached=cached.clip(0, most))
