"""All the figures of one run, as the object that `report --json` prints."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import cast

import numpy as np
import polars as pl

from tracekit.analysis import metrics, pace
from tracekit.analysis.explain.causes import why_slow
from tracekit.analysis.groups import split
from tracekit.analysis.intervals import Distribution, Sample, block, chunk_sample_of, intervals_hold, sample_of
from tracekit.analysis.metric_table import JUDGED, LATENCIES, Gpus, Latency
from tracekit.analysis.phases import Span, spans
from tracekit.analysis.replies import reply_figures
from tracekit.analysis.report import totals
from tracekit.analysis.report.figures import (
    BatchFigures,
    FailureKind,
    Goodput,
    GroupFigures,
    Latencies,
    Occupancy,
    PrefillSlots,
    ReportFigures,
    RequestLatencies,
    ServerFigures,
    SteadyState,
    TimeSlice,
)
from tracekit.analysis.report.notes import notes_on
from tracekit.analysis.report.prediction import prediction_of
from tracekit.analysis.slo import Slo, check_slos, is_good
from tracekit.analysis.verdict.backlog import Times, open_at
from tracekit.analysis.verdict.client import judge_client
from tracekit.analysis.verdict.load import judge_load
from tracekit.analysis.verdict.workload import judge_workload
from tracekit.common.units import SECOND
from tracekit.run.read import Run
from tracekit.run.schema import RunInfo


def summarize(
    run: Run,
    requests: pl.DataFrame,
    gaps: Sample,
    *,
    slos: Sequence[Slo] = (),
    by: str | None = None,
    gpus: int | None = None,
    gpu_cost: float | None = None,
    time_slice: TimeSlice | None = None,
) -> ReportFigures:
    """The figures of the measured `requests`, whose ITL is `gaps`."""
    info = run.info
    measured = requests.filter("measured")
    ok = metrics.without_batches(measured).filter(metrics.is_ok()).with_columns(block())
    finished, seconds = totals.finished(requests, time_slice)
    load = judge_load(requests, scheduled=info.has_schedule)
    client = judge_client(measured, run.info.recording)
    workload = judge_workload(requests, info)
    throughput = totals.throughput(finished, seconds, gpus)
    slo_results = check_slos(measured, slos, gaps, is_whole=totals.is_whole(info))

    def distribution(latency: Latency) -> Distribution:
        if latency.per == "chunk":
            return (gaps if latency.name == "itl" else chunk_sample_of(run.chunks, measured, latency.ms)).summary()
        if latency.per == "session":
            return sample_of(_whole_sessions(requests, info, latency), pl.col(latency.key)).summary()
        return sample_of(ok, latency.ms).summary()

    latencies = cast(Latencies, {latency.key: distribution(latency) for latency in LATENCIES.values()})
    figures: ReportFigures = {
        "run": str(run.path),
        "started": totals.started(info),
        "labels": info.labels,
        "simulated": info.target.simulated,
        "prediction": prediction_of(info, is_whole_run=time_slice is None),
        "ended": info.ended,
        "slice": time_slice,
        "verdict": {"load": load.verdict, "client": client.verdict, "workload": workload.verdict},
        "requests": totals.counts(measured),
        "unmeasured_requests": requests.height - measured.height,
        "failures": _failures(measured),
        "duration_s": seconds,
        **latencies,
        **totals.shares(measured),
        "intervals_hold": intervals_hold(ok),
        "throughput": throughput,
        "cost": totals.costs(throughput, Gpus(gpus, gpu_cost), info),
        "concurrency": _in_flight(requests, seconds, time_slice),
        "prefill_slots": _prefill_slots(measured, info, seconds),
        "speedup": pace.speedup(requests if time_slice else measured, info),
        "cache_warm_at_start": workload.warm_at_start,
        "workload": workload.figures,
        "server": _server(run.server, measured) if seconds else None,
        "load": asdict(load),
        "client": asdict(client),
        "replies": reply_figures(measured),
        "why_slow": why_slow(run, requests),
        "steady_state": _steady_state(ok, load.steady, gpus) if load.steady else None,
        "slos": [result.to_json() for result in slo_results],
        "goodput": _goodput(measured, slos, seconds),
        "batch_apis": _batch_apis(measured, seconds),
        "by": by,
        "groups": _groups(measured, finished, by, slos, seconds) if by else [],
        "notes": [],
    }
    figures["notes"] = notes_on(info, figures, ok, workload.notes)
    return figures


def _failures(requests: pl.DataFrame) -> list[FailureKind]:
    kinds = requests.filter(~metrics.is_ok()).group_by("status", kind=pl.coalesce("error_kind", "status"))
    failures = kinds.agg(count=pl.len(), servers_fault=metrics.is_lost().first(), example=pl.col("error").first())
    return cast(list[FailureKind], failures.sort("count", "kind", descending=[True, False]).to_dicts())


def _latencies(ok: pl.DataFrame) -> RequestLatencies:
    latencies = [latency for latency in JUDGED.values() if latency.per == "request"]
    return cast(RequestLatencies, {latency.key: sample_of(ok, latency.ms).summary() for latency in latencies})


def _whole_sessions(requests: pl.DataFrame, info: RunInfo, latency: Latency) -> pl.DataFrame:
    """A run that ends before its trace does leaves sessions without their last turns, which are not in the log."""
    is_whole = (metrics.is_ok() & pl.col("measured")).all()
    if info.ended != "complete":
        is_whole &= pl.first("session_requests") == pl.len()
    times = pl.col("due_ns", "planned_ns", "end_ns").min()
    return requests.group_by("session", maintain_order=True).agg(latency.ms, times, whole=is_whole).filter("whole")


def _occupancy(starts: Times, ends: Times, seconds: float | None) -> Occupancy:
    if not (seconds and len(starts)):
        return {"mean": None, "max": None}
    return {"mean": float(np.sum(ends - starts)) / SECOND / seconds, "max": int(open_at(starts, ends, starts).max())}


def _in_flight(requests: pl.DataFrame, seconds: float | None, time_slice: TimeSlice | None) -> Occupancy:
    """In a slice, those that were sent before it count too, and only while its own were coming due."""
    measured = requests.filter("measured")
    first, last = measured.select(first=metrics.at_ns().min(), last=metrics.at_ns().max()).row(0)
    if time_slice is None or first == last:
        return _occupancy(*spans(measured, "sent_ns"), seconds)
    during = requests.filter(pl.col("end_ns") > first, pl.col("sent_ns") < last)
    starts, ends = spans(during, "sent_ns")
    return _occupancy(starts.clip(first), ends.clip(max=last), (last - first) / SECOND)


def _prefill_slots(requests: pl.DataFrame, info: RunInfo, seconds: float | None) -> PrefillSlots:
    held = requests.select("sent_ns", freed=pl.coalesce("first_token_ns", "end_ns"))
    in_use = _occupancy(*spans(held, "sent_ns", "freed"), seconds)
    return {"limit": info.options.get("prefill_concurrency"), **in_use}


def server_readings(server: pl.LazyFrame) -> pl.DataFrame:
    """The server table in time order, with each counter as its rise since the reading before. A restart is no fall."""
    rises = pl.col("cache_hit_tokens", "cache_query_tokens", "preemptions").diff().over("url").clip(0)
    return server.sort("at_ns").with_columns(rises).collect()


def _server(server: pl.LazyFrame, requests: pl.DataFrame) -> ServerFigures | None:
    first, last = requests.select(first=metrics.at_ns().min(), last=pl.col("end_ns").max()).row(0)
    readings = server_readings(server).filter(pl.col("at_ns") >= first)
    readings = readings.filter(pl.col("at_ns").shift().over("url").fill_null(first) < last)
    gauges = pl.col("waiting", "running", "kv_usage")
    figures = readings.select(
        gauges.mean().name.suffix("_mean"),
        gauges.max().name.suffix("_max"),
        metrics.hit_ratio("cache_hit_tokens", "cache_query_tokens"),
        preemptions=pl.when(pl.count("preemptions") > 0).then(pl.sum("preemptions")),
    )
    return cast(ServerFigures, figures.row(0, named=True)) if readings.height else None


def _steady_state(ok: pl.DataFrame, span: Span, gpus: int | None) -> SteadyState:
    rows = ok.filter(pl.col("due_ns").is_between(span.from_s * SECOND, span.to_s * SECOND)).with_columns(block())
    return {
        "from_s": span.from_s,
        "to_s": span.to_s,
        "requests": rows.height,
        **_latencies(rows),
        "throughput": totals.throughput(rows, span.to_s - span.from_s, gpus),
    }


def _goodput(requests: pl.DataFrame, slos: Sequence[Slo], seconds: float | None) -> Goodput | None:
    if not any(slo.bounds_each for slo in slos):
        return None
    good, share = metrics.without_batches(requests).select(is_good(slos).sum(), share=is_good(slos).mean()).row(0)
    return {"requests": good, "share": share, "requests_per_s": good / seconds if seconds else None}


def _batch_apis(measured: pl.DataFrame, seconds: float | None) -> list[BatchFigures]:
    found: list[BatchFigures] = []
    for rows in (
        measured.filter(metrics.is_batch()).sort("api", "model", maintain_order=True).partition_by("api", "model")
    ):
        ok, rates = rows.filter(metrics.is_ok()), pace.rates(rows, seconds)
        found.append(
            {
                "api": rows["api"][0],
                "model": rows["model"][0],
                "requests": totals.counts(rows),
                "e2e_ms": sample_of(ok, metrics.e2e_ms()).summary(),
                "requests_per_s": rates["requests_per_s"],
                "input_tokens_per_s": rates["input_tokens_per_s"],
                "mean_batch_size": ok.select(pl.mean("batch_size")).item() if "batch_size" in ok.columns else None,
            }
        )
    return found


def _groups(
    measured: pl.DataFrame, finished: pl.DataFrame, by: str, slos: Sequence[Slo], seconds: float | None
) -> list[GroupFigures]:
    finished_in = split(finished, by)
    return [
        {
            "label": label,
            "requests": totals.counts(rows),
            **_latencies(metrics.without_batches(rows).filter(metrics.is_ok()).with_columns(block())),
            **totals.shares(rows),
            "throughput": totals.throughput(finished_in.get(label, rows.clear()), seconds, None),
            "goodput": _goodput(rows, slos, seconds),
        }
        for label, rows in split(measured, by).items()
    ]
