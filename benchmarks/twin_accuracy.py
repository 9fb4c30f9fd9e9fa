"""Fits each run of one server in turn, predicts all its other runs, and scores the figures and their ranges.

    python benchmarks/twin_accuracy.py FOLDER... [--only REGEX] [--pairs FOLDER]

A folder holds the runs of one server, each beside the trace that repeats it: NAME/ and NAME.parquet.
"""

import argparse
import re
from functools import partial
from pathlib import Path

import polars as pl

from tracekit import InputError, load_run
from tracekit.replayer.plan import Load, Row
from tracekit.sim.fit.learn import learn
from tracekit.sim.virtual.cluster import Scenario
from tracekit.sim.virtual.prediction import FIGURE_COLUMNS, figures_of, judge
from tracekit.sim.virtual.simulate import simulate
from tracekit.sim.virtual.typical import most_typical

FIGURES = ("ttft_p50", "ttft_p99", "tpot_p50", "e2e_p50")


def rows_of(run):
    trace = pl.read_parquet(run.path.with_suffix(".parquet")).sort("arrival_ns")
    return [
        Row(**row, family=number, earliest_ns=row["arrival_ns"])
        for number, row in enumerate(trace.iter_rows(named=True))
    ]


def simulated(run, rows, spec):
    """What `replay --twin` does, without writing the run."""
    load = Load(concurrency=run.info.options.get("concurrency"))
    return simulate(Scenario(spec=spec, load=load), rows, columns=(*FIGURE_COLUMNS, "input_tokens"))


def pairs_of(runs):
    traces = {run.path: rows_of(run) for run in runs}
    truths = {run.path: figures_of(run.requests.collect()) for run in runs}
    for fitted in runs:
        try:
            twin = learn([fitted])
        except InputError as error:
            print(f"{fitted.path.name} cannot be fitted: {error}")
            continue
        for target in runs:
            if target is fitted:
                continue
            rerun = partial(simulated, target, traces[target.path])
            simulation = most_typical(twin, twin.engine, rerun(twin.engine), rerun)
            prediction, figures = judge("", twin, twin.engine, simulation, rerun), figures_of(simulation.requests)
            for name in FIGURES:
                (low, high), value, truth = prediction.ranges[name], figures[name], truths[target.path][name]
                yield {
                    "fitted": fitted.path.name,
                    "target": target.path.name,
                    "figure": name,
                    "trusted": prediction.trusted,
                    "error": value / truth - 1,
                    "held": low <= truth <= high,
                    "reach": max(high / value - 1, 1 - low / value),
                }


def score(pairs):
    error = pl.col("error").abs()
    by_fit = pairs.group_by("figure", "fitted").agg(error.mean()).group_by("figure").agg(pl.median("error"))
    overall = pairs.group_by("figure").agg(
        trusted=pl.mean("trusted"),
        ranges_held=pl.mean("held"),
        median_reach=pl.median("reach"),
        worst_trusted=error.filter("trusted").max(),
    )
    return by_fit.join(overall, "figure").sort("figure", descending=True).with_columns(pl.col(pl.Float64).round(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--only", default="", help="Use only the runs whose names match this.")
    parser.add_argument("--pairs", type=Path, help="Write every prediction to a CSV file in this folder.")
    arguments = parser.parse_args()
    for folder in arguments.folders:
        paths = sorted(info.parent for info in folder.glob("*/run.json"))
        runs = [load_run(path) for path in paths if re.search(arguments.only, path.name)]
        pairs = pl.DataFrame(pairs_of(runs))
        print(f"{folder.name}: {len(runs)} runs. `error` is the mean over the other runs, as the median over the fits.")
        print(score(pairs))
        if arguments.pairs:
            pairs.write_csv(arguments.pairs / f"{folder.name}.csv")


if __name__ == "__main__":
    main()
