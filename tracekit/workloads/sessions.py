"""Draws a group's sessions, all at once. A thread is one growing conversation: a session's own, or a sub-agent's.

Steps are requests, in a frame ordered by thread. Their `offset_ns` counts from the start of their session.
"""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracekit.common.errors import InputError
from tracekit.common.limits import MAX_REQUESTS, MAX_TIME_NS
from tracekit.common.units import parse_time
from tracekit.trace.ids import Ints, key_of, mix
from tracekit.workloads.distributions import counts, times
from tracekit.workloads.spec import Conversation, Group, Service

IS_FIRST = pl.col("thread").ne_missing(pl.col("thread").shift())
IS_LAST = pl.col("thread").ne_missing(pl.col("thread").shift(-1))
IS_ASKED = ~pl.col("is_tool") & pl.col("caller").is_null()  # a step that answers the user's own message
PROMPT = pl.col("opening") + (
    pl.when(IS_FIRST).then(0).otherwise(pl.col("kept").shift() + pl.col("message")).cum_sum().over("thread")
)


class Sessions(NamedTuple):
    steps: pl.DataFrame  # a sub-agent's have a `caller`, the `id` of the step that started it
    prefixes: pl.DataFrame  # thread, role, block, tokens


def draw_sessions(group: Group, service: Service, count: int, rng: np.random.Generator, key: int) -> Sessions:
    main, prefixes = _threads(group, service, count, rng, key)
    main = main.with_columns(id=pl.int_range(pl.len()), session="thread", caller=pl.lit(None, pl.Int64))
    if retrieval := group.retrieval:
        main = main.with_columns(pl.col("pause_ns") + IS_ASKED * retrieval.calls * parse_time(retrieval.time, "time"))
    if not group.subagents:
        return Sessions(_timed(main, pl.lit(0)), prefixes)
    callers = main.filter(~IS_LAST & pl.Series(rng.random(main.height) < group.subagents.probability))["id"].to_numpy()
    callers = _repeat(callers, counts(group.subagents.count, "count")(rng, len(callers)))
    subs, sub_prefixes = _threads(group.subagents, service, len(callers), rng, ~key)
    caller = callers[subs["thread"].to_numpy()]
    subs = _timed(subs, pl.lit(0))
    waits = np.zeros(main.height, np.int64)
    np.maximum.at(waits, caller + 1, (subs["offset_ns"] + subs["service_ns"]).to_numpy())
    main = _timed(main, pl.lit(pl.Series(waits)))
    subs = subs.with_columns(
        pl.col("thread") + count,
        pl.col("offset_ns") + (main["offset_ns"] + main["service_ns"]).gather(caller),
        pl.col("model").fill_null(pl.lit(group.model, pl.String)),
        id=pl.int_range(pl.len()) + main.height,
        session=main["session"].gather(caller),
        caller=caller,
    )
    return Sessions(
        pl.concat([main, subs.select(main.columns)]),
        pl.concat([prefixes, sub_prefixes.with_columns(pl.col("thread") + count)]),
    )


def requests_in(group: Group, steps: pl.DataFrame) -> int:
    """The steps, and the calls that retrieve for them."""
    return steps.height + (group.retrieval.calls * int(steps.select(IS_ASKED.sum()).item()) if group.retrieval else 0)


def check_size(requests: float) -> None:
    if requests > MAX_REQUESTS:
        raise InputError(
            f"The workload needs about {requests:,.0f} requests, and the limit is {MAX_REQUESTS:,}."
            " Lower the rate, the duration, the sessions or the turns."
        )


def _repeat(values: Ints, repeats: Ints) -> Ints:
    check_size(repeats.sum())
    return np.repeat(values, repeats)


def _timed(steps: pl.DataFrame, wait_ns: pl.Expr) -> pl.DataFrame:
    gap = pl.when(IS_FIRST).then(0).otherwise(pl.col("service_ns").shift() + wait_ns + pl.col("pause_ns"))
    steps = steps.with_columns(offset_ns=gap)
    if steps.select((pl.col("offset_ns").cast(pl.Float64).sum().over("thread") > MAX_TIME_NS).any()).item():
        raise InputError("A session would last more than 10 years. Check the units of think_time and tool_time.")
    return steps.with_columns(pl.col("offset_ns").cum_sum().over("thread"))


def _threads(spec: Conversation, service: Service, count: int, rng: np.random.Generator, key: int) -> Sessions:
    thread_of_turn = _repeat(np.arange(count), counts(spec.turns, "turns")(rng, count))
    calls = counts(spec.tool_calls, "tool_calls", least=0)(rng, len(thread_of_turn))
    turn = _repeat(np.arange(len(calls)), calls + 1)
    thread, is_tool, size = thread_of_turn[turn], np.diff(turn, prepend=-1) == 0, len(turn)
    message, pause = counts(spec.message_tokens, "message_tokens")(rng, size), times(spec.think_time, "")(rng, size)
    message[is_tool] = counts(spec.tool_tokens, "tool_tokens")(rng, is_tool.sum())
    pause[is_tool] = times(spec.tool_time, "tool_time")(rng, is_tool.sum())
    output = counts(spec.output_tokens, "output_tokens")(rng, size)
    first = np.searchsorted(thread, np.arange(count))
    if spec.first_message_tokens is not None:
        message[first] = counts(spec.first_message_tokens, "first_message_tokens")(rng, count)
    prefixes, opening = _openings(spec, message[first], output[first], rng, key)
    output = output.clip(max=spec.context_limit - 1)
    steps = pl.DataFrame(
        {"thread": thread, "is_tool": is_tool, "message": message, "output": output, "pause_ns": pause}
    ).with_columns(
        opening=opening[thread],
        kept=np.ceil(output * spec.reply_kept).astype(np.int64).clip(min=1),
        service_ns=parse_time(service.ttft, "ttft") + parse_time(service.tpot, "tpot", zero_ok=True) * (output - 1),
        model=pl.lit(spec.model, pl.String),
    )
    return Sessions(steps.filter(PROMPT + pl.col("output") <= spec.context_limit), prefixes)


def _openings(
    spec: Conversation, message: Ints, output: Ints, rng: np.random.Generator, key: int
) -> tuple[pl.DataFrame, Ints]:
    """Each thread's prefixes, and the length of its whole first prompt."""
    count, roles = len(message), [pool.role for pool in spec.prefixes for _ in range(pool.picks)]
    check_size(count * len(roles) / 10)
    picked, lengths = np.zeros((2, count, len(roles)), np.int64)
    level = 0
    for number, pool in enumerate(spec.prefixes):
        popularity = np.arange(1.0, pool.count + 1) ** -pool.skew
        own_rng = np.random.default_rng(key_of(f"{key} {number}") % 2**63)  # a text is as long in every draw
        picks = rng.choice(pool.count, (count, pool.picks), p=popularity / popularity.sum())
        texts = pool.count
        if pool.uses:
            picks, texts = _replaced(picks, pool.uses * pool.count, own_rng.random(pool.count))
        picked[:, level : level + pool.picks] = picks
        lengths[:, level : level + pool.picks] = counts(pool.tokens, "tokens")(own_rng, texts)[picks]
        level += pool.picks
    natural = lengths.sum(axis=1) + message
    wanted = natural if spec.input_tokens is None else counts(spec.input_tokens, "input_tokens")(rng, count)
    opening = np.minimum(wanted, spec.context_limit - output).clip(min=1)
    if count >= 8 and (opening < wanted).mean() > 0.9:
        raise InputError(
            f"Hardly any first prompt and its reply fit in context_limit = {spec.context_limit:,}."
            " Shorten them, or raise the limit in the workload file."
        )
    # Prefixes that do not fit are cut at one place in prompts of one length, so that those still share them.
    own = np.minimum(int(message.mean()) if count else 0, (opening + 1) // 2)
    room = np.where((spec.input_tokens is None) & (opening == natural), opening - 1, opening - own)
    lengths = np.diff(np.minimum(lengths.cumsum(axis=1), room[:, None]), prepend=0, axis=1)
    blocks, chain = np.empty_like(picked), np.full(count, key)
    for level in range(len(roles)):
        blocks[:, level] = chain = mix(picked[:, level] << 32 | lengths[:, level], chain)
    thread, levels = np.nonzero(lengths)
    role = pl.Series(roles, dtype=pl.String).gather(levels)
    prefixes = {"thread": thread, "role": role, "block": blocks[thread, levels], "tokens": lengths[thread, levels]}
    return pl.DataFrame(prefixes), opening


def _replaced(picks: Ints, lifetime: float, ages: NDArray[np.float64]) -> tuple[Ints, int]:
    """The texts that picks from a pool get, and their number, if each is replaced after `lifetime` picks of any.

    Threads are in order of their start. `ages` says how far through its life each text is at first.
    """
    generation = (np.arange(picks.size).reshape(picks.shape) / lifetime + ages[picks]).astype(np.int64)
    texts, numbers = np.unique(generation * len(ages) + picks, return_inverse=True)
    return numbers.reshape(picks.shape), len(texts)
