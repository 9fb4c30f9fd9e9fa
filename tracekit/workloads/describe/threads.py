"""Reads a trace as the generator would have made it: threads that grow, sub-agents, and openings that are shared.

A thread is a run of requests in which each prompt is the one before and more. Any other request opens a thread.
"""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracekit.content.describe.lru import PromptTree
from tracekit.content.describe.stats import scan
from tracekit.trace.graph import positions_of
from tracekit.trace.history import IS_REPLAYED
from tracekit.trace.ids import Ints
from tracekit.trace.read import Trace

POPULAR_THREADS = 8  # more than branch off from one place in a conversation, so such a prefix is there for good
_LARGEST_BLOCK_TOKENS = 512  # traces of block ids cannot show that a prompt's last, partial block was kept
_LOST_SHARE = 0.05  # of a prompt, which its next turn may lack besides


def read_threads(trace: Trace) -> pl.DataFrame:
    """A row for each request that a replay would send, in order of arrival, with these columns added.

    `previous_*` are of the request before it in its thread, and null for an opener. For an opener, `shared` is how
    much of it other threads have, `lasting` how much of that is a popular prefix, and `prefix` names that prefix.
    `lead` is the first row of the thread that it belongs to: its own or, for a sub-agent, its caller's.
    """
    requests, prompts = scan(trace)
    stored = trace.columns("parents", "ttft_ns", "duration_ns").collect()
    requests = requests.with_columns(
        *stored.drop("parents"),
        base=_rows_of(requests["base"], trace.ids),
        parent=_rows_of(stored["parents"].list.first(), trace.ids),
        is_alone=pl.len().over("session") == 1,
    )
    popular = _popular_depths(prompts)
    previous = _previous_rows(requests, prompts, popular)
    thread = _first_rows(previous)
    is_opener = previous < 0
    shared, lasting, prefix = _openings(prompts, is_opener)
    caller = _callers(requests["parent"].to_numpy(), thread, is_opener)
    before = pl.Series(previous).set(pl.Series(is_opener), None)
    return requests.with_columns(
        *(requests[name].gather(before).alias(f"previous_{name}") for name in ("prompt_tokens", "output_tokens")),
        gap_ns=pl.col("arrival_ns") - requests["arrival_ns"].gather(before),
        is_opener=is_opener,
        thread=thread,
        caller=pl.Series(caller).replace(-1, None),
        lead=_first_rows(np.where(is_opener, caller, previous)),
        shared=shared,
        lasting=lasting,
        prefix=prefix,
    ).filter(IS_REPLAYED, pl.col("prompt_tokens") > 0)


def _rows_of(ids: pl.Series, all_ids: Ints) -> Ints:
    return np.where(ids.is_null(), -1, positions_of(ids.fill_null(0).to_numpy(), all_ids)).astype(np.int64)


def _first_rows(earlier: Ints) -> Ints:
    """Where following `earlier`, which is -1 at the start of a chain, leads from each row."""
    first = np.where(earlier < 0, np.arange(len(earlier)), earlier)
    while not np.array_equal(further := first[first], first):
        first = further
    return first


def _popular_depths(prompts: PromptTree) -> Ints:
    """For each prompt, its known length if many prompts leave the same prefix at that very place, or else 0."""
    places = pl.DataFrame({"source": prompts.source, "known": prompts.known})
    depths = places.select(pl.when(pl.len().over("source", "known") >= POPULAR_THREADS).then("known").otherwise(0))
    return depths.to_series().to_numpy(writable=True)


def _previous_rows(requests: pl.DataFrame, prompts: PromptTree, popular: Ints) -> Ints:
    """Requests that are each a session of their own, as in Mooncake, are joined by their prefixes alone."""
    known, source = prompts.known.tolist(), prompts.source
    length = requests.select(pl.when(IS_REPLAYED).then("prompt_tokens").fill_null(0)).to_series().to_list()
    guessed = np.where(requests["is_alone"].to_numpy() & (popular == 0), source, -1)
    bases = requests["base"].to_numpy()
    follows = np.where(bases >= 0, bases, np.where(requests["is_alone"].to_numpy()[guessed], guessed, -1))
    previous, thread = [-1] * len(length), list(range(len(length)))
    last = list(thread)  # by a thread's first row
    for row, earlier in enumerate(follows.tolist()):
        if not 0 <= earlier < row:
            continue
        before = last[thread[earlier]]
        least_kept = max(length[before] * (1 - _LOST_SHARE) - _LARGEST_BLOCK_TOKENS, length[before] / 2)
        if length[row] > length[before] > 0 and known[row] >= least_kept:
            previous[row], thread[row] = before, thread[before]
            last[thread[row]] = row
    return np.array(previous, np.int64)


def _openings(prompts: PromptTree, is_opener: NDArray[np.bool_]) -> tuple[Ints, Ints, Ints]:
    known, source = np.where(is_opener, prompts.known, 0), prompts.source
    shared, lasting = known.copy(), _popular_depths(prompts._replace(known=known))
    prefix = np.where(lasting > 0, source << 32 | lasting, -1)
    takers = np.flatnonzero((known > 0) & (source >= 0))
    np.maximum.at(shared, source[takers], known[takers])
    # The request that brought a popular prefix has it too, and so has any that shares more than that with one of these.
    for row in takers[lasting[takers] > 0][::-1]:
        if lasting[row] > lasting[source[row]]:
            lasting[source[row]], prefix[source[row]] = lasting[row], prefix[row]
    for row in range(len(known)):
        if not lasting[row] and (origin := source[row]) >= 0 and lasting[origin] <= prompts.known[row]:
            lasting[row], prefix[row] = lasting[origin], prefix[origin]
    return shared, lasting, prefix


def _callers(parent: Ints, thread: Ints, is_opener: NDArray[np.bool_]) -> Ints:
    """For a thread's opener, the request that started it as a sub-agent: one whose own thread went on afterwards."""
    rows = np.arange(len(thread))
    last = np.zeros(len(thread), np.int64)
    np.maximum.at(last, thread, rows)
    return np.where(is_opener & (parent >= 0) & (parent < rows) & (last[thread[parent]] > rows), parent, -1)
