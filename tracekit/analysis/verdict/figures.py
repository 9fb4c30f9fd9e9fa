"""`load` and `client` in the object that `report --json` prints. docs/verdicts.md says what each key means."""

from typing import Literal, TypedDict

LoadWord = Literal["steady", "overloaded", "failing", "too_short", "saturated"]
Trend = Literal["bounded", "growing", "unknown"]


class SpanFigures(TypedDict):
    from_s: float
    to_s: float


class FullFigures(SpanFigures):
    requests_per_s: float
    input_tokens_per_s: float
    output_tokens_per_s: float
    fill_s: float
    outlasted_filling: bool


class EpisodeFigures(SpanFigures):
    peak_s: float
    peak_backlog: int
    longest_delay_s: float
    offered_per_s: float | None
    sustained_per_s: float | None
    drained: bool
    share_of_run: float
    growing_share: float
    overloaded: bool
    where: str | None
    clear: bool


class LoadFigures(TypedDict):
    verdict: LoadWord
    words: str
    backlog: Trend
    where: str | None
    began_s: float | None
    until_s: float | None
    offered_per_s: float | None
    sustained_per_s: float | None
    more_requests: int | None
    more_s: float | None
    steady: SpanFigures | None
    full: FullFigures | None
    episodes: list[EpisodeFigures]


class ClientFigures(TypedDict):
    verdict: Literal["ok", "behind"]
    words: str
    lateness_p99_ms: float | None
    flagged: int
    merged_chunks: int
    own_failures: int
