"""Corrects a measured workload's lengths, until a trace made from it has the figures of the trace that it describes.

The generator draws turns, messages and replies independently of each other, and in real traffic they go together.
So a workload with the right parts can still have the wrong sums.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl
from msgspec.structs import replace

from tracekit.common.errors import InputError
from tracekit.common.limits import MAX_TOKENS
from tracekit.workloads.describe.figures import KeyFigures, key_figures, misses
from tracekit.workloads.describe.tables import Floats, as_count, rescaled
from tracekit.workloads.generator import trial_drawer
from tracekit.workloads.sessions import IS_FIRST, PROMPT, Sessions
from tracekit.workloads.spec import Conversation, Group, Prefix, Workload

C = TypeVar("C", bound=Conversation)

_CLOSE_ENOUGH = 0.25  # of the tolerance, which leaves the rest for the luck of a seed
_MOST_FACTOR = 3
_RELUCTANCE = 0.5  # to change what was measured: a factor of e counts as a miss of this much of the tolerance
_STEP = 0.1  # large enough to move lengths of a few tokens, which are whole numbers
_MOST_ROUNDS = 4
_FAR_OFF = 100.0


class _Factors(NamedTuple):
    """Each pair is for the lengths up to the median, and for those from the 90th percentile on."""

    short_output: float
    long_output: float
    short_opening: float
    long_opening: float
    short_message: float
    long_message: float
    prefix: float
    uses: float
    context: float


def calibrated(spec: Workload, wanted: KeyFigures, rate: float | None) -> Workload:
    """The trials are drawn at `rate`, or without one at the workload's own."""
    draw = trial_drawer(spec, rate)

    def groups_at(logarithms: Floats) -> list[Group]:
        return [_corrected_group(group, _Factors(*np.exp(logarithms).tolist())) for group in spec.groups]

    def errors(logarithms: Floats) -> Floats:
        try:
            parts = list(map(_requests_of, spec.groups, draw(groups_at(logarithms))))
        except InputError:  # these lengths do not fit the context
            return np.full(len(wanted) + len(logarithms), _FAR_OFF)
        # The generator sees to the rate and the shares, whatever becomes of the sessions' sizes.
        made = key_figures(_in_shares(parts, spec.groups), 1)._replace(requests_per_s=wanted.requests_per_s)
        return np.array([*misses(made, wanted), *(_RELUCTANCE * logarithms)])

    return replace(spec, groups=groups_at(_least_errors(errors, len(_Factors._fields))))


def _least_errors(errors: Callable[[Floats], Floats], size: int) -> Floats:
    """Gauss-Newton from zero. scipy's solvers shrink their steps until a percentile's jumps drown the slope."""
    best, bound = np.zeros(size), np.log(_MOST_FACTOR)
    here = errors(best)
    for round_ in range(_MOST_ROUNDS):
        if np.abs(here[:-size]).max() < _CLOSE_ENOUGH:
            break
        step = -_STEP if round_ % 2 else _STEP  # near a jump, the slope on one side misleads
        slopes = np.column_stack([(errors(best + step * unit) - here) / step for unit in np.eye(size)])
        move = np.linalg.lstsq(slopes, -here)[0]
        tried = [
            (errors(point), point) for point in ((best + part * move).clip(-bound, bound) for part in (1, 0.5, 0.2))
        ]
        here, best = min([(here, best), *tried], key=lambda pair: float(np.linalg.norm(pair[0])))
    return best


def _requests_of(group: Group, sessions: Sessions) -> pl.DataFrame:
    """Their lengths and ideal hits, without the cost of making a trace."""
    steps = sessions.steps.with_columns(prompt_tokens=PROMPT)
    prefixes = sessions.prefixes.filter(pl.col("thread").is_in(steps["thread"].implode()))
    known = prefixes.filter(~pl.col("block").is_first_distinct()).group_by("thread").agg(known=pl.sum("tokens"))
    is_echoed = group.echoes_replies & (pl.col("kept") == pl.col("output"))
    cached = pl.col("prompt_tokens") + pl.when(is_echoed).then("output").otherwise(0)
    hits = pl.when(IS_FIRST).then("known").otherwise(cached.shift())
    steps = steps.join(known, on="thread", how="left", maintain_order="left")
    return steps.select("prompt_tokens", output_tokens="output", hit_tokens=hits)


def _in_shares(parts: list[pl.DataFrame], groups: list[Group]) -> pl.DataFrame:
    """Each group's requests, thinned or repeated evenly until they are its share of all."""
    shares = np.array([group.share or 1 for group in groups])
    sizes = np.rint(shares / shares.sum() * sum(part.height for part in parts)).astype(int)
    return pl.concat(
        part[np.arange(size) * part.height // size] if size and part.height else part.clear()
        for part, size in zip(parts, sizes, strict=True)
    )


def _corrected_group(group: Group, factors: _Factors) -> Group:
    return replace(_corrected(group, factors), subagents=group.subagents and _corrected(group.subagents, factors))


def _corrected(conversation: C, factors: _Factors) -> C:
    opening, message = (factors.short_opening, factors.long_opening), (factors.short_message, factors.long_message)
    first, limit = conversation.first_message_tokens, conversation.context_limit
    return replace(
        conversation,
        output_tokens=rescaled(conversation.output_tokens, factors.short_output, factors.long_output),
        first_message_tokens=None if first is None else rescaled(first, *opening),
        message_tokens=rescaled(conversation.message_tokens, *(opening if first is None else message)),
        context_limit=limit if limit == MAX_TOKENS else max(as_count(limit * factors.context), 2),
        prefixes=[_corrected_pool(pool, factors) for pool in conversation.prefixes],
    )


def _corrected_pool(pool: Prefix, factors: _Factors) -> Prefix:
    uses = pool.uses and max(pool.uses * factors.uses, 0.01)
    return replace(pool, tokens=rescaled(pool.tokens, factors.prefix, factors.prefix), uses=uses)
