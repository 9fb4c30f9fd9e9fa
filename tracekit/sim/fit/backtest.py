"""Predicts the fitted runs' own requests. Each step's time comes from a fit that left its stretch of the run out."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from tracekit.analysis import metrics
from tracekit.content.render import Block, TraceMessage
from tracekit.replayer.plan import Load, Row
from tracekit.sim.fit.limits import shared_tokens
from tracekit.sim.fit.observed import ObservedEngine
from tracekit.sim.fit.placing import Policy, cached_tokens
from tracekit.sim.fit.step_cost import Intervals, fit_cost, fold_ns
from tracekit.sim.spec import EngineSpec, StepCost
from tracekit.sim.twin import Backtest
from tracekit.sim.virtual.cluster import Scenario
from tracekit.sim.virtual.prediction import FIGURE_COLUMNS, figures_of
from tracekit.sim.virtual.simulate import simulate


def backtest(
    runs: Sequence[ObservedEngine], spec: EngineSpec, intervals: Intervals, policy: Policy, delay_doubt_ms: float
) -> Backtest:
    without = [fit_cost(intervals, policy, delay_doubt_ms, intervals.fold != fold) for fold in (False, True)]
    step_errors = np.where(intervals.fold, without[True].errors, without[False].errors)
    measured, predicted = [], []
    for observed in runs:
        requests = _requests(observed, policy)
        ok = requests.filter(metrics.is_ok())
        is_scored = pl.col("id").is_in(ok["id"].implode())
        measured.append(observed.run.requests.filter(is_scored).with_columns(measured=True).collect())
        simulated = _simulate(observed, requests, spec, [fit.cost for fit in without])
        predicted.append(simulated.filter(is_scored))
    truth, guess = figures_of(pl.concat(measured, how="diagonal_relaxed")), figures_of(pl.concat(predicted))
    return Backtest(
        requests=sum(map(len, measured)),
        errors={name: _error(guess[name], value) for name, value in truth.items() if value and name in guess},
        step_error=round(float(np.median(np.abs(step_errors))), 4),
    )


def _error(predicted: float, measured: float) -> float:
    return round(max(predicted / measured, 1e-4) - 1, 4)  # never rounded to -1, which no ratio is


def _requests(observed: ObservedEngine, policy: Policy) -> pl.DataFrame:
    requests = observed.requests.with_columns(
        cached=cached_tokens(observed, policy), shared=shared_tokens(observed, policy)
    )
    return requests.filter(~observed.is_return).sort("sent_ns")


def _simulate(
    observed: ObservedEngine, requests: pl.DataFrame, spec: EngineSpec, costs: list[StepCost]
) -> pl.DataFrame:
    stretch_ns = fold_ns(observed)
    scenario = Scenario(
        spec=spec,
        load=Load(concurrency=observed.concurrency),
        hits_are_known=True,
        cost_at=lambda now_ns: costs[now_ns // stretch_ns % 2],
    )
    is_chained = observed.is_closed_loop or bool(observed.concurrency)
    family = pl.col("session").fill_null(pl.col("id").cast(pl.String)) if is_chained else pl.col("id")
    families = requests.with_columns(family=family).partition_by("family")
    rows = (row for number, own in enumerate(families) for row in _family_rows(number, own))
    return simulate(scenario, rows, columns=("id", *FIGURE_COLUMNS)).requests


def _family_rows(number: int, requests: pl.DataFrame) -> Iterator[Row]:
    """A turn waits for the one before it, as it did in the run, so that a slow twin does not pile its turns up."""
    before = None
    for request in requests.iter_rows(named=True):
        shared = request["shared"]
        row = Row(
            id=request["id"],
            arrival_ns=max(request["sent_ns"], 0),
            input_tokens=request["input_tokens"],
            output_tokens=request["output_tokens"] or request["output_chunks"],
            cached_tokens=request["cached"],
            added=(TraceMessage("user", blocks=[Block(shared, shared)]),),
            family=number,
            family_size=requests.height,
            earliest_ns=max(requests["sent_ns"][0], 0),
        )
        if before and before["end_ns"] <= request["sent_ns"]:
            row.parents, row.think_ns = (before["id"],), request["sent_ns"] - before["end_ns"]
        before = request
        yield row
