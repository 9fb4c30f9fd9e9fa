"""The times at which an engine had work and made no step."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from tracekit.analysis.steps.arrays import Floats, Numbers, covering, running_total
from tracekit.analysis.steps.find import Replica
from tracekit.analysis.steps.prefills import MOST_OVER_PRICE, work
from tracekit.common.units import MS

# A shorter silence cannot be told from jitter in the network or the front end.
_LEAST_PAUSE_NS, _LEAST_PAUSE_STEPS = 200 * MS, 4


@dataclass(frozen=True)
class Pauses:
    """In order, and apart."""

    from_ns: Floats
    to_ns: Floats

    def between(self, from_ns: Numbers, to_ns: Numbers) -> Floats:
        if not len(self.from_ns):
            return np.zeros(len(from_ns))
        edges = np.column_stack([self.from_ns, self.to_ns]).ravel()
        paused = np.repeat(running_total(self.to_ns - self.from_ns), 2)[1:-1]
        return np.asarray(np.interp(to_ns, edges, paused) - np.interp(from_ns, edges, paused))


def paused_in_steps(replica: Replica, unexplained_ns: Floats, unstreamed: pl.DataFrame) -> Floats:
    """The part of each step that was a pause. The `unstreamed` requests' prefills could be in any step of theirs."""
    batches = replica.batches
    sent_ns, end_ns, tokens = (unstreamed[name].to_numpy() for name in ("sent_ns", "end_ns", "input_tokens"))
    first, last = (np.searchsorted(batches.end_ns, at_ns) for at_ns in (sent_ns, end_ns))
    most_ns = MOST_OVER_PRICE * replica.prefills.price_ns * work(0 * tokens, tokens)
    unseen_ns = covering(first, np.minimum(last + 1, len(unexplained_ns)), most_ns, len(unexplained_ns))
    # One late answer from an idle engine may have been held up on its way. It takes a second to blame the engine.
    first_tokens = np.bincount(batches.stays.first_step, minlength=len(unexplained_ns) + 1)
    has_witnesses = (batches.running > 0) | (first_tokens[:-1] + first_tokens[1:] > 1)
    return np.where(has_witnesses & (unexplained_ns - unseen_ns >= _least_pause_ns(replica)), unexplained_ns, 0.0)


def find_pauses(replica: Replica, paused_ns: Floats, unanswered_from_ns: Numbers, unanswered_to_ns: Numbers) -> Pauses:
    """The pauses within steps, and those that no step ended, since the requests gave up first."""
    end_ns = replica.batches.end_ns
    start_ns = end_ns - replica.duration_ns
    busy_from, busy_to = start_ns[replica.after_idle], end_ns[np.append(replica.after_idle[1:], True)]
    count = len(unanswered_from_ns)
    # The level is the number of unanswered requests, and is below zero while the engine makes steps.
    edges = np.concatenate([unanswered_from_ns, unanswered_to_ns, busy_from, busy_to]).astype(np.float64)
    changes = np.repeat([1, -1, -count, count], [count, count, len(busy_from), len(busy_to)])
    order = np.argsort(edges, kind="stable")
    is_silent = np.cumsum(changes[order]) > 1
    turns = edges[order][np.diff(is_silent, prepend=False)]
    silent_from, silent_to = turns[::2], turns[1::2]
    is_long = silent_to - silent_from >= _least_pause_ns(replica)

    in_step = paused_ns > 0
    from_ns = np.concatenate([start_ns[in_step], silent_from[is_long]])
    to_ns = np.concatenate([(start_ns + paused_ns)[in_step], silent_to[is_long]])
    return Pauses(np.sort(from_ns), np.sort(to_ns))


def _least_pause_ns(replica: Replica) -> float:
    return max(_LEAST_PAUSE_NS, _LEAST_PAUSE_STEPS * replica.pace.least_ns)
