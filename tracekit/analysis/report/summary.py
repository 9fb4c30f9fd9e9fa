"""All the figures of one run, as the object that `report --json` prints."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.groups import split
from tracekit.analysis.intervals import Sample, block, chunk_sample_of, sample_of
from tracekit.analysis.phases import Span, spans
from tracekit.analysis.report.notes import notes_on, workload_fidelity
from tracekit.analysis.slo import Slo, check_slos, is_good
from tracekit.analysis.verdict.backlog import Times, open_at
from tracekit.analysis.verdict.client import judge_client
from tracekit.analysis.verdict.load import judge_load
from tracekit.common.units import SECOND
from tracekit.run.read import Run
from tracekit.run.schema import RunInfo

Figures = dict[str, Any]

_STATUSES = ("ok", "failed", "cancelled", "skipped")
_FIRST_REQUESTS = 20
_TEMPLATE_TOKENS = 48  # a chat template's own opening is in any server's cache


def summarize(
    run: Run, requests: pl.DataFrame, gaps: Sample, *, slos: Sequence[Slo], by: str | None, gpus: int | None
) -> Figures:
    """The figures of the measured `requests`, whose ITL is `gaps`."""
    measured = requests.filter("measured")
    ok = measured.filter(metrics.is_ok()).with_columns(block())
    load, client = judge_load(requests, scheduled=run.info.has_schedule), judge_client(measured)
    first, last = measured.select(first=metrics.at_ns().min(), last=pl.col("end_ns").max()).row(0)
    seconds = (last - first) / SECOND if last is not None and last > first else None
    read_delay = chunk_sample_of(run.chunks, measured, metrics.read_delay_ms())
    waits = (metrics.ttft_from_due_ms(), metrics.lateness_ms(), metrics.gate_wait_ms(), metrics.slip_ms())
    figures = {
        "run": str(run.path),
        "simulated": run.info.target.simulated,
        "ended": run.info.ended,
        "verdict": {"load": load.verdict, "client": client.verdict},
        "requests": _counts(measured),
        "unmeasured_requests": requests.height - measured.height,
        "failures": _failures(measured),
        "duration_s": seconds,
        **_latencies(ok),
        "itl_ms": gaps.summary(),
        "session_ms": sample_of(_whole_sessions(requests), pl.col("session_ms")).summary(),
        **{wait.meta.output_name(): sample_of(ok, wait).summary() for wait in waits},
        "read_delay_ms": read_delay.summary(),
        "throughput": _throughput(ok, seconds, gpus),
        "concurrency": _occupancy(*spans(measured, "sent_ns"), seconds),
        "prefill_slots": _prefill_slots(measured, run.info, seconds),
        "speedup": _speedup(measured, run.info),
        "cache_hit_ratio": ok.select(metrics.hit_ratio()).item(),
        "ideal_hit_ratio": ok.select(metrics.ideal_hit_ratio()).item(),
        "recorded_hit_ratio": ok.select(metrics.hit_ratio("recorded_cached_tokens", "asked_input_tokens")).item(),
        "cache_warm_at_start": _warm_at_start(requests),
        "workload": workload_fidelity(ok),
        "server": _server(run.server, first, last) if seconds else None,
        "load": asdict(load),
        "client": asdict(client),
        "steady_state": _steady_state(ok, load.steady, gpus) if load.steady else None,
        # JSON has no infinity, and prints one as null.
        "slos": [asdict(slo) | {"infinite": slo.value == math.inf} for slo in check_slos(measured, slos, gaps)],
        "goodput": _goodput(measured, slos, seconds),
        "by": by,
        "groups": [_group(label, rows, slos, seconds) for label, rows in split(measured, by).items()] if by else [],
    }
    return figures | {"notes": notes_on(run.info, figures)}


def _counts(requests: pl.DataFrame) -> dict[str, int]:
    return {"total": requests.height} | {status: int((requests["status"] == status).sum()) for status in _STATUSES}


def _failures(requests: pl.DataFrame) -> list[Figures]:
    kinds = requests.filter(~metrics.is_ok()).group_by("status", kind=pl.coalesce("error_kind", "status"))
    failures = kinds.agg(count=pl.len(), servers_fault=metrics.is_lost().first(), example=pl.col("error").first())
    return failures.sort("count", "kind", descending=[True, False]).to_dicts()


def _latencies(ok: pl.DataFrame) -> Figures:
    return {f"{name}_ms": sample_of(ok, metric()).summary() for name, metric in metrics.LATENCIES.items()}


def _whole_sessions(requests: pl.DataFrame) -> pl.DataFrame:
    whole = (metrics.is_ok() & pl.col("measured")).all()
    times = pl.col("due_ns", "planned_ns", "end_ns").min()
    return (
        requests.group_by("session", maintain_order=True).agg(metrics.session_ms(), times, whole=whole).filter("whole")
    )


def _throughput(ok: pl.DataFrame, seconds: float | None, gpus: int | None) -> Figures:
    def per_s(total: float | None, parts: float | None = 1) -> float | None:
        return total / seconds / parts if seconds and parts and total is not None else None

    tpot_ms = ok.select(metrics.tpot_ms().median()).item()
    rates = {"requests_per_s": per_s(ok.height), "output_tokens_per_s_per_user": 1000 / tpot_ms if tpot_ms else None}
    for name in ("input_tokens", "output_tokens"):
        total = float(ok[name].sum()) if ok[name].count() else None
        for unit, parts in (("s", 1), ("min", 1 / 60), ("s_per_gpu", gpus)):
            rates[f"{name}_per_{unit}"] = per_s(total, parts)
    return rates


def _occupancy(starts: Times, ends: Times, seconds: float | None) -> Figures:
    if not (seconds and len(starts)):
        return {"mean": None, "max": None}
    return {"mean": float(np.sum(ends - starts)) / SECOND / seconds, "max": int(open_at(starts, ends, starts).max())}


def _prefill_slots(requests: pl.DataFrame, info: RunInfo, seconds: float | None) -> Figures:
    held = requests.select("sent_ns", freed=pl.coalesce("first_token_ns", "end_ns"))
    return {"limit": info.options.get("prefill_concurrency")} | _occupancy(*spans(held, "sent_ns", "freed"), seconds)


def _speedup(requests: pl.DataFrame, info: RunInfo) -> Figures:
    """The trace time that was covered, over the time that sending it took."""
    asked = None if info.options.get("concurrency") else info.options.get("speed")
    sent = requests.drop_nulls("sent_ns")
    # Laps of --loop repeat the arrival times, but not the planned ones.
    traced = pl.col("planned_ns") * asked if info.has_schedule else pl.col("arrival_ns")
    covered, took = sent.select(traced.max() - traced.min(), pl.col("sent_ns").max() - pl.col("sent_ns").min()).row(0)
    known = covered and took and (info.has_schedule or not info.options.get("loop"))
    return {"asked": asked, "achieved": covered / took if known else None}


def _warm_at_start(requests: pl.DataFrame) -> bool | None:
    """Whether the first prompts found more in the cache than this run could have put there."""
    first = requests.filter(metrics.is_ok(), "measured", pl.col("turn") == 1).bottom_k(_FIRST_REQUESTS, by="sent_ns")
    own = pl.col("ideal_cached_tokens") * pl.col("input_tokens") / pl.col("asked_input_tokens").clip(1)
    surplus = (pl.col("cached_tokens") - own - _TEMPLATE_TOKENS).clip(0)
    cold = first.select(surplus=surplus, new=pl.col("input_tokens") - own).drop_nulls()
    return bool(cold.select(pl.col("surplus").sum() > 0.1 * pl.col("new").sum()).item()) if cold.height else None


def server_readings(server: pl.LazyFrame) -> pl.DataFrame:
    """The server table in time order, with each counter as its rise since the reading before. A restart is no fall."""
    rises = pl.col("cache_hit_tokens", "cache_query_tokens").diff().over("url").clip(0)
    return server.sort("at_ns").with_columns(rises).collect()


def _server(server: pl.LazyFrame, first: int, last: int) -> Figures | None:
    readings = server_readings(server).filter(pl.col("at_ns") >= first)
    readings = readings.filter(pl.col("at_ns").shift().over("url").fill_null(first) < last)
    gauges = pl.col("waiting", "running", "kv_usage")
    hits = metrics.hit_ratio("cache_hit_tokens", "cache_query_tokens")
    figures = readings.select(gauges.mean().name.suffix("_mean"), gauges.max().name.suffix("_max"), hits)
    return figures.row(0, named=True) if readings.height else None


def _steady_state(ok: pl.DataFrame, span: Span, gpus: int | None) -> Figures:
    rows = ok.filter(pl.col("due_ns").is_between(span.from_s * SECOND, span.to_s * SECOND)).with_columns(block())
    throughput = _throughput(rows, span.to_s - span.from_s, gpus)
    return {**asdict(span), "requests": rows.height, **_latencies(rows), "throughput": throughput}


def _goodput(requests: pl.DataFrame, slos: Sequence[Slo], seconds: float | None) -> Figures | None:
    if not any(slo.bounds_each for slo in slos):
        return None
    good, share = requests.select(is_good(slos).sum(), share=is_good(slos).mean()).row(0)
    return {"requests": good, "share": share, "requests_per_s": good / seconds if seconds else None}


def _group(label: str, requests: pl.DataFrame, slos: Sequence[Slo], seconds: float | None) -> Figures:
    ok = requests.filter(metrics.is_ok()).with_columns(block())
    return {
        "label": label,
        "requests": _counts(requests),
        **_latencies(ok),
        **ok.select(metrics.hit_ratio(), metrics.ideal_hit_ratio()).row(0, named=True),
        "throughput": _throughput(ok, seconds, None),
        "goodput": _goodput(requests, slos, seconds),
    }
