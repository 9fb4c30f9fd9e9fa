"""The client verdict: is this a measurement of the server, or partly of tracekit?"""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.render.view import counted, number, percent
from tracekit.run.schema import RecordingInfo

# One hiccup is over 1% of a short run, so a fault must also be this common.
_LEAST_REQUESTS, _LEAST_CHUNKS = 5, 50
# Too late: over this share of the requests, and this many, were late by both these ms and this part of the median TTFT.
_TOO_LATE = ((0.01, _LEAST_REQUESTS, 5, 0.1), (0.01, 1, 50, 1), (0.5, _LEAST_REQUESTS, 2, 0.1))


@dataclass(frozen=True)
class ClientVerdict:
    verdict: Literal["ok", "behind"]
    words: str
    lateness_p99_ms: float | None  # of all that were sent, ok or not
    flagged: int
    merged_chunks: int
    own_failures: int


def judge_client(requests: pl.DataFrame, recording: RecordingInfo | None = None) -> ClientVerdict:
    if recording:
        return _judge_recorder(requests.height, recording)
    lateness = requests.select(metrics.lateness_ms()).to_series().drop_nulls()
    seen = requests.select(
        typical_ms=pl.coalesce(metrics.ttft_ms(), metrics.e2e_ms()).filter(metrics.is_ok()).median(),
        p99=metrics.percentile(metrics.lateness_ms(), 0.99),
        flagged=pl.col("flagged").sum(),
        merged=pl.col("merged_chunks").sum(),
        chunks=pl.col("output_chunks").sum(),
        own=metrics.is_client_fault().sum(),
    ).row(0, named=True)
    sent = len(lateness)
    faults = []
    if any(
        _common(int((lateness > max(ms, part * (seen["typical_ms"] or 0))).sum()), sent, least, share)
        for share, least, ms, part in _TOO_LATE
    ):
        faults.append(f"it sent late (p99 {number(seen['p99'])} ms, connecting included)")
    if _common(seen["flagged"], sent, _LEAST_REQUESTS) or 0 < sent <= 10 * seen["flagged"]:
        faults.append(f"it read a first or last token late in {percent(seen['flagged'] / sent)} of requests")
    if _common(seen["merged"], seen["chunks"], _LEAST_CHUNKS):
        faults.append(f"{percent(seen['merged'] / seen['chunks'])} of chunks share a stamp because it read late")
    if _common(seen["own"], requests.height, 1):
        faults.append(f"{seen['own']:,} of the requests failed on this side")
    if faults:
        words = (
            f"These figures partly measure tracekit, not the server: {'; '.join(faults)}. "
            "Give it idle cores and more --workers, or lower the load."
        )
    else:
        words = "tracekit kept up." if sent else "No request is in the log, so there is nothing to judge."
    return ClientVerdict("behind" if faults else "ok", words, seen["p99"], seen["flagged"], seen["merged"], seen["own"])


def _judge_recorder(recorded: int, recording: RecordingInfo) -> ClientVerdict:
    words = f"This is real traffic, recorded {'from the wire' if recording.by == 'wire' else 'through the proxy'}."
    if recording.sample < 1:
        words += f" It is {percent(recording.sample)} of the sessions, so the server had more load than this."
    if recording.lost:
        words += (
            f" It lacks {counted(recording.lost, 'request')} that could not be recorded, which are often long ones."
        )
    is_behind = _common(recording.lost, round(recorded / recording.sample) + recording.lost, 1)
    return ClientVerdict("behind" if is_behind else "ok", words, None, 0, 0, 0)


def _common(count: int, among: int, least: int, share: float = 0.01) -> bool:
    return among > 0 and count >= least and count > share * among
