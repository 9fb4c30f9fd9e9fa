"""Reads a run's output as ticks: the moments at which a request got tokens."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from tracekit.analysis.steps.arrays import Flags, Ints, group_ends, opens_group
from tracekit.common.units import MS, US

_OUTPUT_KINDS = ("text", "reasoning", "tool")
# Chunks of one request that are closer than this came in one write. The bounds hold for very fast and slow servers.
_SAME_WRITE_SHARE, _SAME_WRITE_BOUNDS_NS = 0.25, (200 * US, 2 * MS)
_SHORT_STEP_QUANTILE = 0.1  # low enough to miss the steps that a prefill stretched, and above most jitter
_SAME_STEP_SHARE = 0.3  # of a short step
_MOST_FOLLOWERS = 1 / 3  # a gateway that flushes even two events at a time makes half of the chunks followers
_MOST_TOKENS_A_STEP = 6  # more than speculative decoding accepts on average
_FIXED_INTERVAL_SHARE = 0.85  # speculation accepts a varying number of tokens, and a stream interval always the same
_SPECULATIVE_SHARE = 0.25  # of ticks with several tokens; a front end that falls behind now and then merges fewer
_SAMPLED_GAPS = 200_000

NOT_TOGETHER = "the streams do not tick together, as with a hosted API or a network with much jitter"


class HiddenStepsError(Exception):
    """The chunks do not show the engine's steps. The message says why."""


@dataclass(frozen=True)
class Ticks:
    """Sorted by request, then by time."""

    request: Ints  # a row of the requests frame
    at_ns: Ints
    tokens: Ints  # of one choice

    def __len__(self) -> int:
        return len(self.at_ns)

    def take(self, which: Flags | Ints) -> "Ticks":
        return Ticks(self.request[which], self.at_ns[which], self.tokens[which])

    @cached_property
    def bounds_ns(self) -> tuple[int, int]:
        return int(self.at_ns.min()), int(self.at_ns.max())

    @cached_property
    def is_first(self) -> Flags:
        return opens_group(self.request)

    @cached_property
    def firsts(self) -> Ints:
        """Where each stream begins."""
        return np.flatnonzero(self.is_first)

    @cached_property
    def lasts(self) -> Ints:
        return group_ends(self.firsts, len(self))

    @cached_property
    def short_step_ns(self) -> float:
        return _short_step_ns(self, 0)

    @cached_property
    def is_speculative(self) -> bool:
        """Whether a step often gives a request several tokens."""
        later = self.tokens[~self.is_first]
        return bool(np.count_nonzero(later > 1) > _SPECULATIVE_SHARE * len(later))


def read_ticks(chunks: pl.LazyFrame, requests: pl.DataFrame) -> Ticks:
    """The ticks of `requests`, which are sorted by id."""
    every = _output_chunks(chunks, requests["id"])
    if len(every) == len(every.firsts):
        raise HiddenStepsError("no reply was streamed in more than one chunk")
    is_follower = ~every.is_first
    is_follower[1:] &= np.diff(every.at_ns) < _same_step_ns(every)
    leaders = np.flatnonzero(~is_follower)
    choices = requests["choices"].fill_null(1).clip(1).cast(pl.Int32).to_numpy()[every.request[leaders]]
    tokens = np.maximum(np.add.reduceat(every.tokens, leaders) // choices, 1)
    ticks = Ticks(every.request[leaders], every.at_ns[leaders], tokens)
    if choices.sum() < (1 - _MOST_FOLLOWERS) * len(every) or len(ticks) == len(ticks.firsts):
        raise HiddenStepsError(
            f"each reply's chunks arrived about {len(every) / choices.sum():.0f} at a time, "
            "as they do behind a gateway that buffers, or when the client is too busy to read each one"
        )
    _require_a_chunk_each_step(ticks)
    return ticks


def _output_chunks(chunks: pl.LazyFrame, ids: pl.Series) -> Ticks:
    wanted = chunks.filter(pl.col("kind").is_in(_OUTPUT_KINDS), pl.col("id").is_in(ids.implode()))
    tokens = pl.col("tokens").fill_null(1).clip(0, 1 << 20).cast(pl.Int32)
    rows = wanted.select("id", "at_ns", tokens).drop_nulls().collect(engine="streaming")
    request = np.searchsorted(ids.to_numpy(), rows["id"].to_numpy()).astype(np.int32)
    unsorted = Ticks(request, rows["at_ns"].to_numpy(), rows["tokens"].to_numpy())
    return unsorted.take(np.argsort(stream_keys(unsorted, request, unsorted.at_ns))) if rows.height else unsorted


def stream_keys(ticks: Ticks, request: Ints, at_ns: Ints) -> Ints:
    """One number that sorts by request and then by time. It counts microseconds, so that it cannot overflow."""
    zero_ns, last_ns = ticks.bounds_ns
    span_us = (last_ns - zero_ns) // US + 1
    return np.asarray(request.astype(np.int64) * span_us + (at_ns - zero_ns) // US)


def time_order(ticks: Ticks) -> tuple[Ints, Ints]:
    """The ticks in order of time, and each tick's place in that order."""
    by_time = np.argsort(ticks.at_ns).astype(np.int32)
    place = np.empty(len(ticks), np.int32)
    place[by_time] = np.arange(len(ticks), dtype=np.int32)
    return by_time, place


def _same_step_ns(chunks: Ticks) -> float:
    counts = chunks.lasts - chunks.firsts
    mean_gaps = (chunks.at_ns[chunks.lasts] - chunks.at_ns[chunks.firsts])[counts > 0] / counts[counts > 0]
    same_write_ns = float(np.clip(_SAME_WRITE_SHARE * np.median(mean_gaps), *_SAME_WRITE_BOUNDS_NS))
    return max(same_write_ns, _SAME_STEP_SHARE * _short_step_ns(chunks, same_write_ns))


def _short_step_ns(ticks: Ticks, above_ns: float) -> float:
    later = np.flatnonzero(~ticks.is_first)
    later = later[:: len(later) // _SAMPLED_GAPS + 1]
    gaps = ticks.at_ns[later] - ticks.at_ns[later - 1]
    gaps = gaps[gaps > above_ns]
    return float(np.quantile(gaps, _SHORT_STEP_QUANTILE)) if len(gaps) else 0.0


def _require_a_chunk_each_step(ticks: Ticks) -> None:
    is_inner = ~ticks.is_first
    is_inner[ticks.lasts] = False
    tokens = ticks.tokens[is_inner]
    if not len(tokens):
        return
    counts = np.bincount(tokens)
    is_fixed = counts.argmax() > 1 and counts.max() > _FIXED_INTERVAL_SHARE * len(tokens)
    if is_fixed or tokens.mean() > _MOST_TOKENS_A_STEP:
        raise HiddenStepsError(
            f"each chunk carried about {tokens.mean():.0f} tokens, "
            "as with --stream-interval or behind a gateway that buffers"
        )
