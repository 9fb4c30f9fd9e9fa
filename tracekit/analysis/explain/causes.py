"""Why a run's slowest requests were slow, or one request."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from tracekit.analysis.explain.details import details_of
from tracekit.analysis.explain.figures import (
    CAUSES,
    Cause,
    CauseFigures,
    CauseShare,
    ExplainFigures,
    ReplicaFigures,
    SlowRequest,
    WhySlow,
)
from tracekit.analysis.explain.losses import Losses, find_losses
from tracekit.analysis.explain.remedies import remedy
from tracekit.analysis.explain.story import story_of
from tracekit.analysis.explain.words import spent
from tracekit.analysis.render.view import counted, stretch
from tracekit.analysis.steps.find import Replica, Steps, find_steps, sent_requests
from tracekit.common.errors import InputError
from tracekit.common.units import MS, SECOND, format_time
from tracekit.run.read import Run

_SLOW_SHARE = 0.1  # of the requests: those that lost most
# Sharing an engine always costs something. A run is calm while its slow requests lose less than this share of their
# ordinary time, or less than anyone notices, unless a few that lost a long time account for much of the loss.
_CALM_LOSS, _UNNOTICED_NS = 0.3, 100 * MS
_LONG_LOSS_NS, _LONG_LOSS, _LONG_LOSSES_SHARE = 1 * SECOND, 0.1, 0.25
_LEAST_SHARE = 0.005  # a cause with less is within the error of the steps
_LISTED_REQUESTS = 20
_REPORT_CHUNKS = 1_000_000  # a report reads no more than about so many for its one line


@dataclass(frozen=True)
class Explained:
    figures: ExplainFigures
    steps: Steps
    losses: Losses | None  # None where the steps cannot be seen


def explain_run(run: Run, ids: pl.Series, requests: pl.DataFrame | None = None) -> Explained:
    """Explain the slowest of the requests `ids`, by the steps of the whole run, or of some `sent_requests`."""
    explained = _unexplained(run, find_steps(run, requests), len(ids))
    if (losses := explained.losses) is None:
        return explained
    rows = losses.requests.filter(pl.col("id").is_in(ids.implode())).sort("lost", "id", descending=[True, False])
    figures = explained.figures
    figures.update({"requests": rows.height, "left_out_requests": len(ids) - rows.height})
    if rows.is_empty():
        figures["words"] = "It cannot see steps: none of these requests was streamed."
        return explained
    slow = rows.head(math.ceil(_SLOW_SHARE * rows.height))
    _add_loss(figures, slow)
    if _is_calm(slow):
        figures["finding"] = "calm"
        figures["words"] = f"No culprit: the {how_much(figures)}."
        return explained
    causes = _causes(run, losses, slow)
    figures.update({"finding": "slow", "causes": causes})
    figures["words"] = f"{causes[0]['share']:.0%} of the slow requests' lost time was spent {causes[0]['words']}."
    listed = rows.head(_LISTED_REQUESTS).filter(pl.col("lost") >= _UNNOTICED_NS)
    figures["slowest"] = [_slow_request(losses, row) for row in listed.iter_slices(1)]
    return explained


def explain_request(run: Run, request: int) -> Explained:
    if run.requests.filter(pl.col("id") == request).select(pl.len()).collect().item() == 0:
        raise InputError(f"--request: {run.path} has no request {request}. Without it, explain lists the slowest.")
    explained = _unexplained(run, find_steps(run), 1)
    figures = explained.figures
    figures["request"] = request
    if (losses := explained.losses) is None:
        return explained
    row = losses.requests.filter(pl.col("id") == request)
    if row.is_empty():
        figures["words"] = f"It cannot see steps for request {request}: it was refused, not sent or not streamed."
        return explained
    _add_loss(figures, row)
    figures.update({"requests": 1, "left_out_requests": 0, "story": story_of(losses, row.row(0, named=True))})
    figures.update({"causes": _causes(run, losses, row), "slowest": [_slow_request(losses, row)]})
    figures["finding"] = "calm" if _is_calm(row) else "slow"
    figures["words"] = f"Request {request} lost {format_time(row['lost'][0])}, beyond an ordinary "
    figures["words"] += f"{format_time(row['ordinary'][0])}."
    return explained


def why_slow(run: Run, requests: pl.DataFrame) -> WhySlow:
    """For a report on the measured `requests`. Of a large run it reads only the part around the slowest of them."""
    ids, sent, prefix = requests.filter("measured")["id"], sent_requests(run), ""
    if sent["output_chunks"].sum() > _REPORT_CHUNKS and len(chosen := sent.filter(pl.col("id").is_in(ids.implode()))):
        part = _worst_part(chosen)
        from_ns, last_sent_ns, to_ns = part.select(pl.min("sent_ns"), last=pl.max("sent_ns"), to=pl.max("end_ns")).row(
            0
        )
        ids, sent = part["id"], sent.filter(pl.col("end_ns") >= from_ns, pl.col("sent_ns") <= to_ns)
        prefix = f"Of the requests sent {stretch(from_ns / SECOND, last_sent_ns / SECOND)}, the run's worst part: "
    figures = explain_run(run, ids, sent).figures
    words = prefix + figures["words"][0].lower() + figures["words"][1:] if prefix else figures["words"]
    return {"finding": figures["finding"], "words": words, "causes": figures["causes"], "slowest": figures["slowest"]}


def _worst_part(requests: pl.DataFrame) -> pl.DataFrame:
    """Requests in a row that have half of a report's chunks, and were furthest from the run's usual time a chunk."""
    e2e, chunks = pl.col("end_ns") - pl.col("sent_ns"), pl.col("output_chunks").fill_null(0)
    excess = (e2e - chunks * (e2e / chunks.clip(1)).median()).fill_null(0).clip(0)
    size = max(requests.height * _REPORT_CHUNKS // 2 // max(int(requests["output_chunks"].sum()), 1), 1)
    rows = requests.sort("sent_ns")
    worst = rows.select(excess.pow(2).rolling_sum(max(size // 2, 1), min_samples=1, center=True).arg_max()).item()
    return rows.slice(max(min(worst - size // 2, rows.height - size), 0), size)


def _unexplained(run: Run, steps: Steps, requests: int) -> Explained:
    counts = dict(steps.requests["replica"].value_counts().iter_rows())
    figures: ExplainFigures = {
        "run": str(run.path),
        "predicted": run.info.prediction is not None,
        "from_s": None,
        "to_s": None,
        "request": None,
        "finding": "cannot_see_steps",
        "words": f"It cannot see steps: {steps.hidden}.",
        "causes": [],
        "story": [],
        "requests": 0,
        "left_out_requests": requests,
        "unrecorded_requests": run.info.recording.lost if run.info.recording else 0,
        "slow_requests": 0,
        "lost_ms": None,
        "ordinary_ms": None,
        "slowest": [],
        "replicas": [_replica_figures(replica, counts[replica.name]) for replica in steps.replicas],
        "replicas_from": steps.replicas_from,
    }
    return Explained(
        figures, steps, None if steps.hidden else find_losses(steps, never_preempted=_never_preempted(run))
    )


def _never_preempted(run: Run) -> bool:
    """Only a counter at 0 is sure. Behind a router, one that does not rise may be another replica's."""
    return bool(run.server.select(pl.col("preemptions").max()).collect().item() == 0)


def _replica_figures(replica: Replica, requests: int) -> ReplicaFigures:
    decoding = replica.batches.decodes > 0
    return {
        "replica": replica.name,
        "requests": requests,
        "steps": len(decoding),
        "step_ms": float(np.median(replica.duration_ns[decoding])) / MS if decoding.any() else None,
        "mean_batch": float(replica.batches.decodes[decoding].mean()) if decoding.any() else None,
        "max_batch": int(replica.batches.decodes.max()),
    }


def _add_loss(figures: ExplainFigures, slow: pl.DataFrame) -> None:
    lost_ms, ordinary_ms = slow.select(pl.col("lost", "ordinary").mean() / MS).row(0)
    figures.update({"slow_requests": slow.height, "lost_ms": lost_ms, "ordinary_ms": ordinary_ms})


def how_much(figures: ExplainFigures) -> str:
    lost, ordinary = (format_time((ms or 0) * MS) for ms in (figures["lost_ms"], figures["ordinary_ms"]))
    mean = " on average" if figures["slow_requests"] > 1 else ""
    among = f"slowest {figures['slow_requests']:,} of {counted(figures['requests'], 'request')}"
    return f"{among} lost {lost}{mean}, beyond an ordinary {ordinary}"


def _is_calm(slow: pl.DataFrame) -> bool:
    lost, ordinary = pl.col("lost"), pl.col("ordinary")
    is_widespread = (lost.sum() >= _CALM_LOSS * ordinary.sum()) & (lost.mean() >= _UNNOTICED_NS)
    long_losses = lost.filter(lost >= _LONG_LOSS_NS, lost >= _LONG_LOSS * ordinary).sum()
    return not slow.select(is_widespread | (long_losses > _LONG_LOSSES_SHARE * lost.sum())).item()


def _shares(rows: pl.DataFrame) -> list[tuple[Cause, float]]:
    """Largest first."""
    lost_ns = max(float(rows["lost"].sum()), 1)
    shares = [(cause, float(rows[cause].sum()) / lost_ns) for cause in CAUSES]
    return sorted((each for each in shares if each[1] >= _LEAST_SHARE), key=lambda each: -each[1])


def _causes(run: Run, losses: Losses, rows: pl.DataFrame) -> list[CauseFigures]:
    during = pl.col("at_ns").is_between(rows["sent_ns"].min(), rows["end_ns"].max())
    kv_usage = run.server.filter(during).select(pl.col("kv_usage").max()).collect().item()
    replicas, causes = len(losses.ledgers), list[CauseFigures]()
    for cause, share in _shares(rows):
        details = details_of(cause, losses, rows, kv_usage)
        causes.append(
            {
                "cause": cause,
                "share": share,
                "lost_ms": float(rows[cause].sum()) / rows.height / MS,
                "request": details.request,
                "request_share": details.request_share,
                "replica": details.replica,
                "from_s": None if details.from_ns is None else float(details.from_ns) / SECOND,
                "to_s": None if details.to_ns is None else float(details.to_ns) / SECOND,
                "limit": details.limit,
                "words": spent(cause, details, losses.ordinary_prompt_tokens, replicas),
                "remedy": remedy(cause, details.limit, run.info.target.server, replicas),
            }
        )
    return causes


def _slow_request(losses: Losses, row: pl.DataFrame) -> SlowRequest:
    request: dict[str, Any] = row.row(0, named=True)

    def named(cause: Cause, share: float) -> CauseShare:
        culprit = details_of(cause, losses, row).request if cause == "other_prefill" else None
        replica = request["replica"] if cause in ("pause", "slow_replica") else None
        return {"cause": cause, "share": share, "request": culprit, "replica": replica}

    first_token_ns = request["first_token_ns"]
    return {
        "id": request["id"],
        "session": request["session"],
        "replica": request["replica"],
        "status": request["status"],
        "sent_s": request["sent_ns"] / SECOND,
        "ttft_ms": None if first_token_ns is None else (first_token_ns - request["sent_ns"]) / MS,
        "e2e_ms": (request["end_ns"] - request["sent_ns"]) / MS,
        "lost_ms": request["lost"] / MS,
        "causes": [named(*each) for each in _shares(row)],
    }
