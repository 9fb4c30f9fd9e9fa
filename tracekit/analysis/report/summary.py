"""All the figures of one run, as the object that `report --json` prints."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, cast

import numpy as np
import polars as pl

from tracekit.analysis import metrics, pace
from tracekit.analysis.explain.causes import why_slow
from tracekit.analysis.groups import split
from tracekit.analysis.intervals import Distribution, Sample, block, chunk_sample_of, intervals_hold, sample_of
from tracekit.analysis.metric_table import COSTS, JUDGED, LATENCIES, SHARES, Hardware, Latency
from tracekit.analysis.phases import Span, spans
from tracekit.analysis.replies import reply_figures
from tracekit.analysis.render.view import clock_time
from tracekit.analysis.report.figures import (
    Costs,
    FailureKind,
    Goodput,
    GroupFigures,
    Latencies,
    Occupancy,
    PrefillSlots,
    ReportFigures,
    RequestCounts,
    RequestLatencies,
    ServerFigures,
    Shares,
    SteadyState,
    Throughput,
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

Figures = dict[str, Any]

_LOSE_REQUESTS = ("cut_short", "worker_died", "disk_full")  # endings after which the log lacks some that were sent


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
    ok = measured.filter(metrics.is_ok()).with_columns(block())
    seconds = pace.duration_s(measured)
    load = judge_load(requests, scheduled=info.has_schedule)
    client = judge_client(measured, run.info.recording)
    workload = judge_workload(requests, info)
    throughput = _throughput(ok, seconds, gpus)
    slo_results = check_slos(measured, slos, gaps, is_whole=info.ended not in _LOSE_REQUESTS)
    groups = split(measured, by) if by else {}

    def distribution(latency: Latency) -> Distribution:
        if latency.per == "chunk":
            return (gaps if latency.name == "itl" else chunk_sample_of(run.chunks, measured, latency.ms)).summary()
        if latency.per == "session":
            return sample_of(_whole_sessions(requests, info, latency), pl.col(latency.key)).summary()
        return sample_of(ok, latency.ms).summary()

    latencies = cast(Latencies, {latency.key: distribution(latency) for latency in LATENCIES.values()})
    figures: ReportFigures = {
        "run": str(run.path),
        "started": clock_time(info.start_unix_ns, "%Y-%m-%dT%H:%M:%SZ") if info.start_unix_ns else None,
        "labels": info.labels,
        "simulated": info.target.simulated,
        "prediction": prediction_of(info, is_whole_run=time_slice is None),
        "ended": info.ended,
        "slice": time_slice,
        "verdict": {"load": load.verdict, "client": client.verdict, "workload": workload.verdict},
        "requests": _counts(measured),
        "unmeasured_requests": requests.height - measured.height,
        "failures": _failures(measured),
        "duration_s": seconds,
        **latencies,
        **_shares(measured),
        "intervals_hold": intervals_hold(ok),
        "throughput": throughput,
        "cost": _costs(throughput, Hardware(gpus, gpu_cost), len(info.target.urls)),
        "concurrency": _occupancy(*spans(measured, "sent_ns"), seconds),
        "prefill_slots": _prefill_slots(measured, info, seconds),
        "speedup": pace.speedup(measured, info),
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
        "by": by,
        "groups": [_group(label, rows, slos, seconds) for label, rows in groups.items()],
        "notes": [],
    }
    figures["notes"] = notes_on(info, figures, ok, workload.notes)
    return figures


def _counts(requests: pl.DataFrame) -> RequestCounts:
    def count(status: str) -> int:
        return int((requests["status"] == status).sum())

    return {
        "total": requests.height,
        "ok": count("ok"),
        "failed": count("failed"),
        "cancelled": count("cancelled"),
        "skipped": count("skipped"),
    }


def _failures(requests: pl.DataFrame) -> list[FailureKind]:
    kinds = requests.filter(~metrics.is_ok()).group_by("status", kind=pl.coalesce("error_kind", "status"))
    failures = kinds.agg(count=pl.len(), servers_fault=metrics.is_lost().first(), example=pl.col("error").first())
    return cast(list[FailureKind], failures.sort("count", "kind", descending=[True, False]).to_dicts())


def _latencies(ok: pl.DataFrame) -> RequestLatencies:
    latencies = [latency for latency in JUDGED.values() if latency.per == "request"]
    return cast(RequestLatencies, {latency.key: sample_of(ok, latency.ms).summary() for latency in latencies})


def _shares(requests: pl.DataFrame) -> Shares:
    return cast(Shares, requests.select(share.value for share in SHARES.values()).row(0, named=True))


def _whole_sessions(requests: pl.DataFrame, info: RunInfo, latency: Latency) -> pl.DataFrame:
    """A run that ends before its trace does leaves sessions without their last turns, which are not in the log."""
    is_whole = (metrics.is_ok() & pl.col("measured")).all()
    if info.ended != "complete":
        is_whole &= pl.first("session_requests") == pl.len()
    times = pl.col("due_ns", "planned_ns", "end_ns").min()
    return requests.group_by("session", maintain_order=True).agg(latency.ms, times, whole=is_whole).filter("whole")


def _throughput(ok: pl.DataFrame, seconds: float | None, gpus: int | None) -> Throughput:
    rates = pace.rates(ok, seconds)
    for name in ("input_tokens", "output_tokens"):
        per_s = rates[f"{name}_per_s"]
        rates[f"{name}_per_min"] = None if per_s is None else per_s * 60
        rates[f"{name}_per_s_per_gpu"] = None if per_s is None or not gpus else per_s / gpus
    tpot_ms = ok.select(metrics.tpot_ms().median()).item()
    rates["output_tokens_per_s_per_user"] = 1000 / tpot_ms if tpot_ms else None
    return cast(Throughput, rates)


def _costs(throughput: Mapping[str, Any], hardware: Hardware, servers: int) -> Costs | None:
    if (per_hour := hardware.cost_per_hour(servers)) is None:
        return None
    costs = {name: cost.of(throughput[cost.rate.name], per_hour) for name, cost in COSTS.items()}
    return cast(Costs, {"gpus": hardware.priced_gpus(servers), "gpu_cost": hardware.gpu_cost, **costs})


def _occupancy(starts: Times, ends: Times, seconds: float | None) -> Occupancy:
    if not (seconds and len(starts)):
        return {"mean": None, "max": None}
    return {"mean": float(np.sum(ends - starts)) / SECOND / seconds, "max": int(open_at(starts, ends, starts).max())}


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
        "throughput": _throughput(rows, span.to_s - span.from_s, gpus),
    }


def _goodput(requests: pl.DataFrame, slos: Sequence[Slo], seconds: float | None) -> Goodput | None:
    if not any(slo.bounds_each for slo in slos):
        return None
    good, share = requests.select(is_good(slos).sum(), share=is_good(slos).mean()).row(0)
    return {"requests": good, "share": share, "requests_per_s": good / seconds if seconds else None}


def _group(label: str, requests: pl.DataFrame, slos: Sequence[Slo], seconds: float | None) -> GroupFigures:
    ok = requests.filter(metrics.is_ok()).with_columns(block())
    return {
        "label": label,
        "requests": _counts(requests),
        **_latencies(ok),
        **_shares(requests),
        "throughput": _throughput(ok, seconds, None),
        "goodput": _goodput(requests, slos, seconds),
    }
