"""The object that `explain --json` prints. docs/explain.md says what each key means."""

from typing import Literal, TypedDict, get_args

from tracekit.analysis.steps.find import ReplicaSource

Cause = Literal[
    "own_prefill", "cache_miss", "other_prefill", "queue", "batch", "preempted", "pause", "slow_replica", "unknown"
]
CAUSES: tuple[Cause, ...] = get_args(Cause)
Finding = Literal["slow", "calm", "cannot_see_steps"]
Limit = Literal["batch", "kv_cache"]


class CauseShare(TypedDict):
    cause: Cause
    share: float
    request: int | None
    replica: str | None


class CauseFigures(CauseShare):
    lost_ms: float
    request_share: float | None
    from_s: float | None
    to_s: float | None
    limit: Limit | None
    words: str
    remedy: str


class SlowRequest(TypedDict):
    id: int
    session: str | None
    replica: str | None
    status: str
    sent_s: float
    ttft_ms: float | None
    e2e_ms: float
    lost_ms: float
    causes: list[CauseShare]


class Event(TypedDict):
    at_s: float
    words: str


class ReplicaFigures(TypedDict):
    replica: str
    requests: int
    steps: int
    step_ms: float | None
    mean_batch: float | None
    max_batch: int


class WhySlow(TypedDict):
    """The part that a report holds too."""

    finding: Finding
    words: str
    causes: list[CauseFigures]
    slowest: list[SlowRequest]


class ExplainFigures(WhySlow):
    run: str
    predicted: bool
    from_s: float | None
    to_s: float | None
    request: int | None
    story: list[Event]
    requests: int
    left_out_requests: int
    unrecorded_requests: int
    slow_requests: int
    lost_ms: float | None
    ordinary_ms: float | None
    replicas: list[ReplicaFigures]
    replicas_from: ReplicaSource
