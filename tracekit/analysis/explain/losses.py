"""The time that each request lost, by cause.

Lost time is a request's E2E beyond its ordinary time: what an ordinary prompt with a reply of that length takes on the
idle server. A cause gets only the time that the steps show for it, and the rest is `unknown`.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.explain.figures import CAUSES
from tracekit.analysis.explain.pauses import Pauses, find_pauses
from tracekit.analysis.explain.peers import compare_replicas
from tracekit.analysis.explain.timeline import Timeline, between, timeline_of
from tracekit.analysis.explain.waits import Waits, find_waits
from tracekit.analysis.steps.arrays import Floats, Ints, ratio, totals
from tracekit.analysis.steps.bunches import Streams
from tracekit.analysis.steps.find import Steps, ideal_cached
from tracekit.analysis.steps.prefills import work

_KNOWN_CAUSES = [cause for cause in CAUSES if cause != "unknown"]
_QUICKEST_SHARE = 0.02  # of the requests: those taken to have met no one in their way
_SLOW_REPLICA_SHARE = 0.1  # of a replica's time lost to its slowness, from which its queue is put down to that too

Amounts = dict[str, Floats]
"""Nanoseconds by cause, and under `ordinary`. Each has an entry for every request of the run."""


@dataclass(frozen=True)
class Ledger:
    """What one replica's requests went through."""

    timeline: Timeline
    waits: Waits
    pauses: Pauses


@dataclass(frozen=True)
class Losses:
    steps: Steps
    ledgers: dict[str, Ledger]
    ordinary_prompt_tokens: int  # those that had to be computed
    # Those that can be explained, with their `row` in `steps.requests`, and `ordinary`, `lost` and each cause in ns.
    requests: pl.DataFrame


@dataclass(frozen=True)
class _Prompt:
    tokens: float
    needed_tokens: float  # beside an ideal cache

    @property
    def work(self) -> float:
        return float(work(np.array(self.tokens - self.needed_tokens), np.array(self.needed_tokens)))


def find_losses(steps: Steps, *, never_preempted: bool = False) -> Losses:
    """`never_preempted` is the server's own word. Then a stream that fell silent was held up by something else."""
    requests, streams = steps.requests.with_row_index("row"), steps.streams
    computed = np.zeros(requests.height, np.int64)
    for replica in steps.replicas:
        is_first = replica.batches.stays.tokens_before == 0
        computed[replica.batches.stays.request[is_first]] = replica.prefills.tokens[is_first]
    began = computed > 0
    least = pl.Series(streams.input_tokens) - requests.select(ideal_cached()).to_series()
    needed = np.where(least.is_null(), computed, np.clip(least.fill_null(0).to_numpy(), 1, np.maximum(computed, 1)))
    ordinary = _Prompt(float(np.median(streams.input_tokens[began])), float(np.median(needed[began])))

    slowness = compare_replicas(steps)
    unfinished = requests.filter(~metrics.is_ok(), ~metrics.is_client_fault()).drop_nulls("end_ns")
    unstreamed = requests.filter(metrics.is_ok(), pl.Series(~began)).drop_nulls(["end_ns", "input_tokens"])
    amounts = {name: np.zeros(requests.height) for name in (*_KNOWN_CAUSES, "ordinary")}
    ledgers = {}
    for replica in steps.replicas:
        might_be_on_it = pl.col("replica").fill_null(replica.name) == replica.name
        timeline = timeline_of(replica, needed, slowness.get(replica.name), unstreamed.filter(might_be_on_it))
        delay_ns = _delay_ns(timeline, streams)
        ledgers[replica.name] = ledger = _ledger(timeline, streams, delay_ns, unfinished, began)
        _add_waiting(amounts, ledger, delay_ns, needed, ordinary)
        _add_running(amounts, timeline, streams, ordinary)
        _add_preempted(amounts, timeline, never_preempted)
        _add_replica(amounts, ledger, requests)
    _blame_slow_replicas_for_their_queues(amounts, ledgers)
    return Losses(steps, ledgers, round(ordinary.needed_tokens), _shared_out(requests, amounts, began))


def _delay_ns(timeline: Timeline, streams: Streams) -> float:
    """The time that every request spends outside the engine's steps: in the network, and in the front end."""
    replica = timeline.replica
    stays, pieces = replica.batches.stays, replica.prefills.pieces
    prefill_ns = totals(pieces.stay, work(pieces.past_tokens, pieces.tokens), len(stays.request))
    prefill_ns = prefill_ns * replica.prefills.price_ns + replica.pace.least_ns
    outside_ns = replica.batches.end_ns[stays.first_step] - streams.sent_ns[stays.request] - prefill_ns
    return max(float(np.quantile(outside_ns, _QUICKEST_SHARE, method="lower")), 0.0)


def _ledger(
    timeline: Timeline, streams: Streams, delay_ns: float, unfinished: pl.DataFrame, began: np.ndarray
) -> Ledger:
    own = unfinished.filter(pl.col("replica") == timeline.replica.name)
    row, end_ns = own["row"].to_numpy().astype(np.int64), own["end_ns"].to_numpy()
    waits = find_waits(timeline, streams, delay_ns, row[~began[row]], end_ns[~began[row]])
    silent_from_ns = own.select(pl.coalesce("last_token_ns", "sent_ns")).to_series().to_numpy()
    return Ledger(timeline, waits, find_pauses(timeline.replica, timeline.paused_ns, silent_from_ns, end_ns))


def _add_waiting(amounts: Amounts, ledger: Ledger, delay_ns: float, needed: Ints, ordinary: _Prompt) -> None:
    """From being sent to the first token."""
    timeline, waits, replica = ledger.timeline, ledger.waits, ledger.timeline.replica
    request, stays = waits.request, replica.batches.stays

    def held_by(kind: str) -> Floats:
        return waits.around_queue(timeline.by_step(timeline.held_ns * timeline.share_of_pieces(kind)))

    own_pieces_ns = timeline.held_ns * timeline.share_of_pieces("prompt")
    own_ns = totals(stays.request[replica.prefills.pieces.stay], own_pieces_ns, len(needed))[request]
    ordinary_ns = ordinary.work * replica.prefills.price_ns + replica.pace.least_ns
    is_long = needed[request] > ordinary.needed_tokens
    amounts["ordinary"][request] += delay_ns + ordinary_ns
    amounts["own_prefill"][request] += np.maximum(own_ns - ordinary_ns, 0) * is_long
    amounts["other_prefill"][request] += np.maximum(held_by("prompt") - own_ns, 0)
    amounts["cache_miss"][request] += held_by("cache_miss")
    amounts["preempted"][request] += held_by("preempted")
    queue_ns = between(replica.duration_ns - timeline.paused_ns, waits.kept_from, waits.kept_to)
    amounts["queue"][request] += queue_ns * waits.is_queue


def _add_running(amounts: Amounts, timeline: Timeline, streams: Streams, ordinary: _Prompt) -> None:
    """While in the batch."""
    replica = timeline.replica
    stays, pace = replica.batches.stays, replica.pace

    def summed(by_step: np.ndarray) -> Floats:
        return between(by_step, stays.first_step + 1, stays.last_step + 1)

    def add(name: str, by_stay: Floats) -> None:
        np.add.at(amounts[name], stays.request, by_stay)

    for kind, cause in (("prompt", "other_prefill"), ("cache_miss", "cache_miss"), ("preempted", "preempted")):
        add(cause, summed(timeline.by_step(timeline.stretch_ns * timeline.share_of_pieces(kind))))
    decode_ns = summed(timeline.decode_ns)
    steps = summed(replica.batches.decodes > 0) * ratio(decode_ns, summed(replica.decode_ns))  # with the drift
    reply_so_far = stays.tokens_before + stays.tokens / 2
    alone_ns = steps * pace.step_ns(1, streams.input_tokens[stays.request] + reply_so_far)
    ordinary_ns = steps * pace.step_ns(1, ordinary.tokens + reply_so_far)
    add("ordinary", ordinary_ns)
    add("own_prefill", np.maximum(alone_ns - ordinary_ns, 0))
    add("batch", np.maximum(decode_ns - alone_ns, 0))


def _add_preempted(amounts: Amounts, timeline: Timeline, never_preempted: bool) -> None:
    """From leaving the batch to the next token."""
    replica = timeline.replica
    stays = replica.batches.stays
    is_return = stays.tokens_before > 0
    left, back = timeline.place(stays.ready_ns[is_return]), stays.first_step[is_return] + 1
    away_ns = between(replica.duration_ns - timeline.paused_ns, left, back) - replica.pace.least_ns
    np.add.at(amounts["ordinary"], stays.request[is_return], replica.pace.least_ns)
    np.add.at(amounts["preempted"], stays.request[is_return], np.maximum(away_ns, 0))
    if never_preempted:
        amounts["preempted"][:] = 0


def _add_replica(amounts: Amounts, ledger: Ledger, requests: pl.DataFrame) -> None:
    """Its pauses, and its slowness, which takes its share of every other amount."""
    timeline, request = ledger.timeline, ledger.waits.request
    sent_ns = requests["sent_ns"].to_numpy()[request]
    end_ns = requests["end_ns"].fill_null(requests["sent_ns"]).to_numpy()[request]
    if timeline.slow_ns is not None:
        start, stop = timeline.place(sent_ns), timeline.place(end_ns)
        working_ns = between(timeline.replica.duration_ns - timeline.paused_ns, start, stop)
        share = ratio(between(timeline.slow_ns, start, stop), working_ns)
        moved_ns = sum(amount[request] for amount in amounts.values()) * share
        for amount in amounts.values():
            amount[request] *= 1 - share
        amounts["slow_replica"][request] = moved_ns
    amounts["pause"][request] = ledger.pauses.between(sent_ns, end_ns)


def _blame_slow_replicas_for_their_queues(amounts: Amounts, ledgers: dict[str, Ledger]) -> None:
    """As far as the healthy replicas have none."""
    slow: list[Ints] = []
    healthy: list[Ints] = []
    for ledger in ledgers.values():
        slow_ns, total_ns = ledger.timeline.slow_ns, ledger.timeline.replica.duration_ns.sum()
        is_slow = slow_ns is not None and slow_ns.sum() > _SLOW_REPLICA_SHARE * total_ns
        (slow if is_slow else healthy).append(ledger.waits.request)
    queue_ns = amounts["queue"]
    for request in slow if healthy else ():
        usual_ns = queue_ns[np.concatenate(healthy)].mean()
        moved_ns = queue_ns[request] * max(1 - usual_ns / max(queue_ns[request].mean(), 1), 0)
        queue_ns[request] -= moved_ns
        amounts["slow_replica"][request] += moved_ns


def _shared_out(requests: pl.DataFrame, amounts: Amounts, began: np.ndarray) -> pl.DataFrame:
    """Make the causes add up to the lost time. They shrink if they claim more, and never grow."""
    lost = (pl.col("end_ns") - pl.col("sent_ns") - pl.col("ordinary")).clip(0)
    claimed = pl.sum_horizontal(_KNOWN_CAUSES)
    scale = pl.when(claimed > pl.col("lost")).then(pl.col("lost") / claimed).otherwise(1.0)
    rows = requests.with_columns(pl.Series(name, amount) for name, amount in amounts.items()).with_columns(lost=lost)
    # A request that was refused at once says nothing about slowness.
    rows = rows.filter(pl.col("ordinary") > 0, pl.Series(began) | (pl.col("lost") > 0)).drop_nulls("lost")
    return rows.with_columns(pl.col(_KNOWN_CAUSES) * scale, unknown=(pl.col("lost") - claimed).clip(0))
