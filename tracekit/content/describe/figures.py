"""The objects that `inspect --json` prints. docs/workloads.md says what each key means."""

from typing import Any, TypedDict


class TraceTotals(TypedDict):
    requests: int
    sessions: int
    requests_per_s: float | None
    input_tokens: int | None
    output_tokens: int | None
    ideal_hit_ratio: float | None


class NamedTotals(TraceTotals):
    """Of one group or model."""

    name: str | None


class BatchTotals(TypedDict):
    """Of the embeddings requests, or the rerank ones."""

    api: str
    requests: int
    mean_texts: float | None
    mean_tokens: float | None


class Percentiles(TypedDict):
    mean: float
    min: float
    p50: float
    p90: float
    p99: float
    max: float


class RateOverTime(TypedDict):
    window_s: int
    peak: float
    peak_from_s: float
    peak_to_s: float
    requests_per_s: list[float]


class CachePoint(TypedDict):
    cache_tokens: int
    hit_ratio: float


class CacheNeeds(TypedDict):
    distinct_tokens: int
    tokens_for_share_of_ideal: dict[str, int | None]
    lru: list[CachePoint]
    bytes_per_token: int | None  # with --kv-shape


class TraceFigures(TraceTotals):
    trace: str
    duration_s: float
    recorded_hit_ratio: float | None
    lead_in_requests: int
    not_replayed: int
    requests_with_parents: int
    joins: int
    unknown_input_tokens: int
    unknown_output_tokens: int
    burstiness: float | None
    rate_over_time: RateOverTime
    input_length: Percentiles | None
    output_length: Percentiles | None
    turns: Percentiles | None
    session_s: Percentiles | None
    think_ms: Percentiles | None
    interarrival_ms: Percentiles | None
    batch_apis: list[BatchTotals]
    cache: CacheNeeds
    groups: list[NamedTotals]
    models: list[NamedTotals]
    content: dict[str, int]
    api: dict[str, int]
    status: dict[str, int]
    tokens_source: dict[str, int]
    longest_session: str
    origin: dict[str, Any]


class TreeRow(TypedDict):
    """One request of a session."""

    id: int
    arrival_ns: int
    parents: list[int]
    base: int | None
    think_ns: int | None
    input_tokens: int | None
    output_tokens: int | None
    model: str | None
    status: str | None
    depth: int
    opens: bool  # it is the first of a branch
    role: str | None
    text: str | None


class SessionTree(TypedDict):
    session: str
    tree: list[TreeRow]
