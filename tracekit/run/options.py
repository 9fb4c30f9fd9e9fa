"""The options that a run was made with, as run.json stores them."""

import math
from typing import Any, Literal, TypedDict

RouterName = Literal["session", "round-robin", "least-loaded", "prefix"]


class RunOptions(TypedDict, total=False):
    """What shapes the load, and nothing that can hold a secret. A run that was not replayed has few of them."""

    model: str | None
    api: str | None
    session_header: str | None
    replica_header: str | None
    router: RouterName
    replicas: int | None
    cache_tokens: int | None
    mode: Literal["closed", "open"]
    speed: float | Literal["max"]
    scale: float
    concurrency: int | None
    prefill_concurrency: int | None
    duration_ns: int | None
    loop: bool
    measure_from_ns: int | None
    warmup: int
    workers: int
    ray: bool
    history: Literal["live", "recorded"]
    output_length: Literal["recorded", "forced", "natural"]
    stream: Literal["always", "recorded"]
    hosted_tools: bool
    prime: bool
    primed_sessions: int
    extra_body: dict[str, Any]
    corpus: str | None
    timeout_ns: int | None
    max_time_ns: int | None
    on_failure: Literal["continue", "skip"]
    max_error_rate: float | None
    request_id_prefix: str


def has_schedule(speed: float | Literal["max"], concurrency: int | None) -> bool:
    """Whether the trace's clock says when requests are due. Otherwise the server sets the pace."""
    return speed not in ("max", math.inf) and not concurrency
