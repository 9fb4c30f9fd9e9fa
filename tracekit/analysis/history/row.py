"""One run's row. It has the report's figures that are quick to find, since a year of runs is read at once."""

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.history.figures import RowVerdicts, RunRow, Statistics
from tracekit.analysis.intervals import chunk_sample_of
from tracekit.analysis.metric_table import JUDGED, Gpus, statistic_of
from tracekit.analysis.report import totals
from tracekit.analysis.report.figures import TimeSlice
from tracekit.analysis.report.view import load_options
from tracekit.analysis.slo import Slo, slos_met
from tracekit.analysis.verdict.client import judge_client
from tracekit.analysis.verdict.load import judge_load
from tracekit.analysis.verdict.workload import judge_workload
from tracekit.run.read import Run

STATISTICS = tuple(Statistics.__annotations__)
ROW_LATENCIES = [latency for latency in JUDGED.values() if latency.per == "request"]


def run_row(
    run: Run, requests: pl.DataFrame, slos: list[Slo], hardware: Gpus, time_slice: TimeSlice | None, *, judged: bool
) -> RunRow:
    """Only a run that is `judged` gets the load and workload verdicts, which take longer than all the rest."""
    info, servers = run.info, len(run.info.target.urls)
    measured = requests.filter("measured")
    ok = metrics.without_batches(measured).filter(metrics.is_ok())
    finished, seconds = totals.finished(requests, time_slice)
    throughput = totals.throughput(finished, seconds, hardware.gpus)
    gaps = chunk_sample_of(run.chunks, ok, metrics.itl_ms()) if any(slo.is_of_chunks for slo in slos) else None
    met = slos_met(measured, slos, gaps, is_whole=totals.is_whole(info))
    verdict: RowVerdicts = {"load": None, "client": judge_client(measured).verdict, "workload": None}
    if judged:
        verdict["load"] = judge_load(requests, scheduled=info.has_schedule).verdict
        verdict["workload"] = judge_workload(requests, info).verdict
    return {
        "run": str(run.path),
        "started": totals.started(info),
        "labels": info.labels,
        "trace": info.trace.name,
        "trace_digest": info.trace.digest,
        "offered": ", ".join([*([f"{servers} servers"] if servers > 1 else []), *load_options(info)]),
        "simulated": info.target.simulated,
        "predicted": info.prediction is not None,
        "ended": info.ended,
        "verdict": verdict,
        "requests": totals.counts(measured),
        "duration_s": seconds,
        "latencies": _latencies(ok),
        **totals.shares(measured),
        "throughput": throughput,
        "cost": totals.costs(throughput, hardware, info),
        "slos": [{"slo": slo.text, "met": is_met} for slo, is_met in zip(slos, met, strict=True)],
    }


def _latencies(ok: pl.DataFrame) -> dict[str, Statistics]:
    values = ok.select(latency.ms for latency in ROW_LATENCIES)
    mean, p50, p90, p99 = (values.select(statistic_of(pl.all(), name)).row(0, named=True) for name in STATISTICS)
    return {key: {"mean": mean[key], "p50": p50[key], "p90": p90[key], "p99": p99[key]} for key in values.columns}
