"""The facts behind each cause, for some of the requests: which prompt, which replica, which limit."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from tracekit.analysis.explain.figures import Cause, Limit
from tracekit.analysis.explain.losses import Ledger, Losses
from tracekit.analysis.explain.timeline import between
from tracekit.analysis.steps.arrays import Floats, Ints, Numbers, totals

_AT_LIMIT_SHARE = 0.7  # of the time in the queue. A batch that the KV cache limits varies with its requests' lengths
_FULL_KV_USAGE = 0.85  # engines keep some room for the running replies to grow


@dataclass(frozen=True)
class Details:
    """A cause fills in those that it has."""

    request: int | None = None
    session: str | None = None
    request_share: float | None = None  # of the cause's time
    replica: str | None = None
    from_ns: float | None = None
    to_ns: float | None = None
    tokens: int | None = None
    count: int | None = None
    factor: float | None = None
    limit: Limit | None = None


def details_of(cause: Cause, losses: Losses, rows: pl.DataFrame, kv_usage: float | None = None) -> Details:
    """`rows` are some of `losses.requests`. `kv_usage` is the most that the server's metrics showed."""
    by_replica = rows.group_by("replica").agg(pl.sum(cause)).sort(cause, "replica", descending=[True, False])
    ledger = losses.ledgers[by_replica["replica"][0]]
    own = rows.filter(pl.col("replica") == ledger.timeline.replica.name, pl.col(cause) > 0)
    match cause:
        case "other_prefill":
            return _longest_prefill(losses, rows)
        case "own_prefill":
            tokens = losses.steps.streams.input_tokens[rows["row"].to_numpy()]
            return Details(tokens=round(np.average(tokens, weights=rows[cause].to_numpy())))
        case "cache_miss":
            missed = np.concatenate([each.timeline.missed_tokens for each in losses.ledgers.values()])
            return Details(count=int(np.count_nonzero(missed)), tokens=int(missed.sum()))
        case "queue":
            return _limit(ledger, own["row"].to_numpy(), kv_usage)
        case "batch":
            return _batch(ledger, own)
        case "preempted":
            stays = (each.timeline.replica.batches.stays for each in losses.ledgers.values())
            return Details(count=sum(int(np.count_nonzero(each.tokens_before)) for each in stays), limit="kv_cache")
        case "pause":
            return _longest_pause(ledger, own)
        case "slow_replica":
            return _slowness(ledger, own)
    return Details()


def _longest_prefill(losses: Losses, rows: pl.DataFrame) -> Details:
    """The prompt that cost these requests most."""
    blames = {name: _blame(losses.ledgers[name], own["row"].to_numpy()) for (name,), own in rows.group_by("replica")}
    name = max(sorted(blames), key=lambda name: blames[name].max())
    stay, replica = int(blames[name].argmax()), losses.ledgers[name].timeline.replica
    pieces = replica.prefills.pieces
    first, last = pieces.step[pieces.stay == stay][[0, -1]]
    culprit = losses.steps.requests.row(int(replica.batches.stays.request[stay]), named=True)
    paused_ns = losses.ledgers[name].timeline.paused_ns[first]
    return Details(
        request=culprit["id"],
        session=culprit["session"],
        request_share=float(blames[name][stay] / max(sum(blame.sum() for blame in blames.values()), 1)),
        replica=name,
        from_ns=float(replica.batches.end_ns[first] - replica.duration_ns[first] + paused_ns),
        to_ns=float(replica.batches.end_ns[last]),
        tokens=int(replica.prefills.tokens[stay]),
    )


def _blame(ledger: Ledger, chosen: Ints) -> Floats:
    """By stay: the time that its prefill cost the chosen requests, other than itself."""
    timeline, waits = ledger.timeline, ledger.waits
    stays, pieces = timeline.replica.batches.stays, timeline.replica.prefills.pieces
    waited, ran = np.isin(waits.request, chosen), np.isin(stays.request, chosen)

    def exposed(starts: Numbers, stops: Numbers) -> Floats:
        """How many of the ranges hold each piece's step. One that holds a part counts in part."""
        return _time_inside(starts, pieces.step) - _time_inside(stops, pieces.step)

    waiting = exposed(waits.start[waited], waits.kept_from[waited]) + exposed(waits.kept_to[waited], waits.to[waited])
    running = exposed(stays.first_step[ran] + 1, stays.last_step[ran] + 1)
    cost_ns = timeline.held_ns * np.maximum(waiting - ran[pieces.stay], 0) + timeline.stretch_ns * running
    return totals(pieces.stay, cost_ns * timeline.share_of_pieces("prompt"), len(stays.request))


def _time_inside(places: Numbers, step: Ints) -> Floats:
    """For each step, the sum over the places of how much of that step comes after the place."""
    places = np.sort(places)
    sums = np.append(0, np.cumsum(places))
    before, within = np.searchsorted(places, step), np.searchsorted(places, step + 1)
    return np.asarray(before + (within - before) * (step + 1) - (sums[within] - sums[before]), np.float64)


def _limit(ledger: Ledger, chosen: Ints, kv_usage: float | None) -> Details:
    waits, batches = ledger.waits, ledger.timeline.replica.batches
    queued = np.isin(waits.request, chosen) & waits.is_queue
    start, stop = waits.kept_from[queued], waits.kept_to[queued]
    largest = int(batches.running.max())
    # A place stays empty for a step or two after a request has left, and while the next one's prompt is computed.
    is_plain = (batches.decodes > 0) & (ledger.timeline.by_step(ledger.timeline.held_ns) == 0)
    is_at_limit = is_plain & (batches.running >= largest - largest // 8)
    at_limit_share = between(is_at_limit, start, stop).sum() / max(between(is_plain, start, stop).sum(), 1)
    limit: Limit | None
    if kv_usage is None:
        limit = "batch" if at_limit_share >= _AT_LIMIT_SHARE and not batches.stays.tokens_before.any() else "kv_cache"
    elif kv_usage * (largest + 1) / max(largest, 1) >= _FULL_KV_USAGE:  # with one more request
        limit = "kv_cache"
    else:
        limit = "batch" if at_limit_share >= _AT_LIMIT_SHARE / 2 else None
    return Details(limit=limit, count=largest, tokens=int(batches.context_tokens.max()))


def _lives(ledger: Ledger, rows: pl.DataFrame) -> tuple[Floats, Floats]:
    return ledger.timeline.place(rows["sent_ns"].to_numpy()), ledger.timeline.place(rows["end_ns"].to_numpy())


def _batch(ledger: Ledger, rows: pl.DataFrame) -> Details:
    replica, lives = ledger.timeline.replica, _lives(ledger, rows)
    steps = max(between(replica.batches.decodes > 0, *lives).sum(), 1)
    step_ns = between(replica.decode_ns, *lives).sum() / steps
    alone_ns = max(float(replica.pace.step_ns(1, rows["input_tokens"].fill_null(0).to_numpy().mean())), 1)
    return Details(count=round(between(replica.batches.decodes, *lives).sum() / steps), factor=step_ns / alone_ns)


def _longest_pause(ledger: Ledger, rows: pl.DataFrame) -> Details:
    from_ns, to_ns = ledger.pauses.from_ns, ledger.pauses.to_ns
    hit = np.searchsorted(rows["sent_ns"].sort(), to_ns) - np.searchsorted(rows["end_ns"].sort(), from_ns)
    worst = int((hit * (to_ns - from_ns)).argmax())
    name = ledger.timeline.replica.name
    return Details(replica=name, from_ns=from_ns[worst], to_ns=to_ns[worst], count=int(np.count_nonzero(hit)))


def _slowness(ledger: Ledger, rows: pl.DataFrame) -> Details:
    timeline, lives = ledger.timeline, _lives(ledger, rows)
    assert timeline.slow_ns is not None
    working_ns = between(timeline.replica.duration_ns - timeline.paused_ns, *lives).sum()
    healthy_ns = max(working_ns - between(timeline.slow_ns, *lives).sum(), 1)
    return Details(replica=timeline.replica.name, factor=float(working_ns / healthy_ns))
