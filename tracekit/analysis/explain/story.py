"""What happened to one request, in order."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tracekit.analysis.explain.figures import Event
from tracekit.analysis.explain.losses import Ledger, Losses
from tracekit.analysis.render.view import counted
from tracekit.common.units import SECOND, format_time

_Moments = Iterator[tuple[float, str]]


def story_of(losses: Losses, request: dict[str, Any]) -> list[Event]:
    """`request` is a row of `losses.requests`."""
    ledger = losses.ledgers[request["replica"]]
    where = f" to replica {request['replica']}" if len(losses.ledgers) > 1 else ""
    prompt = counted(int(losses.steps.streams.input_tokens[request["row"]]), "token")
    ending = "Ended" if request["status"] == "ok" else f"Ended as {request['status']} ({request['error_kind']})"
    moments = [
        (request["sent_ns"], f"Sent{where}, with a prompt of {prompt}."),
        *_queue(ledger, request["row"]),
        *_stays(ledger, request["row"]),
        *_pauses(ledger, request["sent_ns"], request["end_ns"]),
    ]
    moments = [(max(at_ns, request["sent_ns"]), words) for at_ns, words in moments]
    moments.sort(key=lambda moment: moment[0])
    moments.append((request["end_ns"], f"{ending}, after {format_time(request['end_ns'] - request['sent_ns'])}."))
    return [{"at_s": float(at_ns / SECOND), "words": words} for at_ns, words in moments]


def _queue(ledger: Ledger, row: int) -> _Moments:
    waits, replica = ledger.waits, ledger.timeline.replica
    for wait in np.flatnonzero((waits.request == row) & waits.is_queue):
        first, stop = int(waits.kept_from[wait]), int(waits.kept_to[wait])
        from_ns, running = replica.start_ns(first), round(replica.batches.running[first:stop].mean())
        length = format_time(replica.batches.end_ns[stop - 1] - from_ns)
        yield from_ns, f"Waited in the queue for {length}, while about {counted(running, 'request')} ran."


def _stays(ledger: Ledger, row: int) -> _Moments:
    replica = ledger.timeline.replica
    batches, stays, pieces = replica.batches, replica.batches.stays, replica.prefills.pieces
    for stay in np.flatnonzero(stays.request == row):
        began = int(pieces.step[pieces.stay == stay][0])
        computed, missed = counted(int(replica.prefills.tokens[stay]), "token"), ledger.timeline.missed_tokens[stay]
        if stays.tokens_before[stay]:
            yield stays.ready_ns[stay], f"Left the batch, after {counted(int(stays.tokens_before[stay]), 'token')}."
            yield replica.start_ns(began), f"Came back, and computed about {computed} again."
        else:
            spared = f" An ideal cache held {missed:,} of them." if missed else ""
            yield (
                replica.start_ns(began) + ledger.timeline.paused_ns[began],
                f"Its prefill computed {computed}.{spared}",
            )
        steps = slice(stays.first_step[stay] + 1, stays.last_step[stay] + 1)
        decodes, duration_ns = batches.decodes[steps], replica.duration_ns[steps]
        opening = "Its reply went on" if stays.tokens_before[stay] else "Its first token came"
        then = ""
        if decodes.any():
            then = (
                f", then {counted(int(np.count_nonzero(decodes)), 'step')} in a batch of about "
                f"{decodes[decodes > 0].mean():.0f}. The median took {format_time(np.median(duration_ns))}, "
                f"and the longest {format_time(duration_ns.max())}"
            )
        yield batches.end_ns[stays.first_step[stay]], f"{opening}{then}."


def _pauses(ledger: Ledger, sent_ns: int, end_ns: int) -> _Moments:
    pauses = ledger.pauses
    for pause in np.flatnonzero((pauses.to_ns > sent_ns) & (pauses.from_ns < end_ns)):
        length = format_time(pauses.to_ns[pause] - pauses.from_ns[pause])
        yield pauses.from_ns[pause], f"The engine made no step for {length}."
