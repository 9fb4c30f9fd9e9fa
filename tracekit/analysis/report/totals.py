"""The figures that a run's report shares with its row among many runs."""

from collections.abc import Mapping
from typing import Any, cast

import polars as pl

from tracekit.analysis import metrics, pace
from tracekit.analysis.metric_table import COSTS, SHARES, Gpus
from tracekit.analysis.render.view import clock_time
from tracekit.analysis.report.figures import Costs, RequestCounts, Shares, Throughput, TimeSlice
from tracekit.run.schema import RunInfo


def started(info: RunInfo) -> str | None:
    return clock_time(info.start_unix_ns, "%Y-%m-%dT%H:%M:%SZ") if info.start_unix_ns else None


def is_whole(info: RunInfo) -> bool:
    """Whether every request that was sent is in the log."""
    return info.ended not in ("cut_short", "worker_died", "disk_full")


def finished(requests: pl.DataFrame, time_slice: TimeSlice | None) -> tuple[pl.DataFrame, float | None]:
    """The requests that rates count, and the time that they are over."""
    if time_slice:
        return pace.finished_in_slice(requests, time_slice["to_s"])
    measured = requests.filter("measured")
    return measured, pace.duration_s(measured)


def counts(requests: pl.DataFrame) -> RequestCounts:
    def count(status: str) -> int:
        return int((requests["status"] == status).sum())

    return {
        "total": requests.height,
        "ok": count("ok"),
        "failed": count("failed"),
        "cancelled": count("cancelled"),
        "skipped": count("skipped"),
    }


def shares(requests: pl.DataFrame) -> Shares:
    return cast(Shares, requests.select(share.value for share in SHARES.values()).row(0, named=True))


def throughput(requests: pl.DataFrame, seconds: float | None, gpus: int | None) -> Throughput:
    rates = pace.rates(requests, seconds)
    for name in ("input_tokens", "output_tokens"):
        per_s = rates[f"{name}_per_s"]
        rates[f"{name}_per_min"] = None if per_s is None else per_s * 60
        rates[f"{name}_per_s_per_gpu"] = None if per_s is None or not gpus else per_s / gpus
    tpot_ms = requests.select(metrics.tpot_ms().filter(metrics.is_ok()).median()).item()
    rates["output_tokens_per_s_per_user"] = 1000 / tpot_ms if tpot_ms else None
    return cast(Throughput, rates)


def costs(rates: Mapping[str, Any], hardware: Gpus, info: RunInfo) -> Costs | None:
    servers = len(info.target.urls)
    if (per_hour := hardware.cost_per_hour(servers)) is None:
        return None
    prices = {name: cost.of(rates[cost.rate.name], per_hour) for name, cost in COSTS.items()}
    return cast(Costs, {"gpus": hardware.priced_gpus(servers), "gpu_cost": hardware.gpu_cost, **prices})
