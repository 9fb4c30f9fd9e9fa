"""The object that `report --json` prints for many runs. A row's keys mean what they do in one run's report."""

from typing import TypedDict

from tracekit.analysis.report.figures import Costs, Note, RequestCounts, Shares, Throughput
from tracekit.run.schema import Ending


class Statistics(TypedDict):
    mean: float | None
    p50: float | None
    p90: float | None
    p99: float | None


class RowVerdicts(TypedDict):
    load: str | None  # null for all but the latest runs
    client: str
    workload: str | None  # likewise


class RowSlo(TypedDict):
    slo: str
    met: bool


class RunRow(Shares):
    run: str
    started: str | None
    labels: dict[str, str]
    trace: str
    trace_digest: str
    offered: str  # the load options, in words
    simulated: bool
    predicted: bool
    ended: Ending
    verdict: RowVerdicts
    requests: RequestCounts
    duration_s: float | None
    latencies: dict[str, Statistics]  # by key, such as ttft_ms
    throughput: Throughput
    cost: Costs | None
    slos: list[RowSlo]


class UnreadRun(TypedDict):
    run: str
    error: str


class HistoryFigures(TypedDict):
    runs: list[RunRow]  # the oldest first
    unread: list[UnreadRun]
    by: str | None
    notes: list[Note]
