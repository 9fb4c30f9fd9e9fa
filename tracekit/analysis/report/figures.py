"""The object that `report --json` prints. docs/report.md says what each key means."""

from typing import Any, TypedDict

from tracekit.analysis.explain.figures import WhySlow
from tracekit.analysis.intervals import Distribution
from tracekit.analysis.pace import Speedup
from tracekit.analysis.replies import ReplyFigures
from tracekit.analysis.report.prediction import Prediction
from tracekit.analysis.slo import SloFigures
from tracekit.analysis.verdict.workload import WorkloadFigures
from tracekit.run.schema import Ending


class Verdicts(TypedDict):
    load: str
    client: str
    workload: str | None


class RequestCounts(TypedDict):
    total: int
    ok: int
    failed: int
    cancelled: int
    skipped: int


class FailureKind(TypedDict):
    status: str
    kind: str
    count: int
    servers_fault: bool
    example: str | None


class RequestLatencies(TypedDict):
    ttft_ms: Distribution
    answer_ms: Distribution
    tpot_ms: Distribution
    stall_ms: Distribution
    e2e_ms: Distribution


class Latencies(RequestLatencies):
    itl_ms: Distribution
    session_ms: Distribution
    gate_wait_ms: Distribution
    ttft_from_due_ms: Distribution
    lateness_ms: Distribution
    slip_ms: Distribution
    read_delay_ms: Distribution


class Shares(TypedDict):
    error_rate: float | None
    invalid_rate: float | None
    cache_hit_ratio: float | None
    ideal_hit_ratio: float | None
    recorded_hit_ratio: float | None


class Throughput(TypedDict):
    requests_per_s: float | None
    tokens_per_s: float | None
    input_tokens_per_s: float | None
    input_tokens_per_min: float | None
    input_tokens_per_s_per_gpu: float | None
    output_tokens_per_s: float | None
    output_tokens_per_min: float | None
    output_tokens_per_s_per_gpu: float | None
    output_tokens_per_s_per_user: float | None


class Costs(TypedDict):
    gpus: int
    gpu_cost: float
    cost_per_thousand_requests: float | None
    cost_per_million_tokens: float | None
    cost_per_million_output_tokens: float | None


class Occupancy(TypedDict):
    mean: float | None
    max: int | None


class PrefillSlots(Occupancy):
    limit: int | None


class ServerFigures(TypedDict):
    """From the server's own /metrics."""

    waiting_mean: float | None
    waiting_max: float | None
    running_mean: float | None
    running_max: float | None
    kv_usage_mean: float | None
    kv_usage_max: float | None
    cache_hit_ratio: float | None
    preemptions: float | None


class SteadyState(RequestLatencies):
    from_s: float
    to_s: float
    requests: int
    throughput: Throughput


class Goodput(TypedDict):
    requests: int
    share: float | None
    requests_per_s: float | None


class GroupFigures(RequestLatencies, Shares):
    label: str
    requests: RequestCounts
    throughput: Throughput
    goodput: Goodput | None


class BatchFigures(TypedDict):
    """Of one model's embeddings or rerank requests."""

    api: str
    model: str | None
    requests: RequestCounts
    e2e_ms: Distribution
    requests_per_s: float | None
    input_tokens_per_s: float | None
    mean_batch_size: float | None


class TimeSlice(TypedDict):
    """--from and --to."""

    from_s: float | None
    to_s: float | None


class Note(TypedDict):
    kind: str
    text: str


class ReportFigures(Latencies, Shares):
    run: str
    started: str | None  # in UTC, as ISO 8601
    labels: dict[str, str]
    simulated: bool
    prediction: Prediction | None
    ended: Ending
    slice: TimeSlice | None
    verdict: Verdicts
    requests: RequestCounts
    unmeasured_requests: int
    failures: list[FailureKind]
    duration_s: float | None
    intervals_hold: bool
    throughput: Throughput
    cost: Costs | None
    concurrency: Occupancy
    prefill_slots: PrefillSlots
    speedup: Speedup
    cache_warm_at_start: bool | None
    workload: WorkloadFigures
    server: ServerFigures | None
    load: dict[str, Any]  # the fields of verdict.load.LoadVerdict
    client: dict[str, Any]  # the fields of verdict.client.ClientVerdict
    why_slow: WhySlow
    replies: ReplyFigures
    steady_state: SteadyState | None
    slos: list[SloFigures]
    goodput: Goodput | None
    batch_apis: list[BatchFigures]
    by: str | None
    groups: list[GroupFigures]
    notes: list[Note]
