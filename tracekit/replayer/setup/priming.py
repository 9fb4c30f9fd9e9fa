"""Finds what was in the server's cache before a trace began, and the requests that put it there again."""

import secrets
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import accumulate, takewhile

import numpy as np
import polars as pl
from msgspec.structs import replace

from tracekit.common.jsonio import loads
from tracekit.common.units import SECOND
from tracekit.content.blocks import BlockEncoder
from tracekit.content.render import Block, TraceMessage
from tracekit.content.warm import NO_MESSAGES, WHOLE, WarmPrefixes, longest_text, message_key
from tracekit.replayer.driver.feed import block_scratch, family_numbers
from tracekit.replayer.plan import PRIMING_LAP, Row
from tracekit.replayer.setup.survey import Survey, as_row
from tracekit.trace.history import IS_REPLAYED, blocks_of
from tracekit.wire.apis import APIS, GENERATING_APIS
from tracekit.wire.conversation import plain_role

_WITHIN_NS = 600 * SECOND  # a prefix that lay unused for longer is unlikely to have been in the cache
_MOST_ROWS, _MOST_TEXT_ROWS = 50_000, 5_000  # so that the start is not held up
_SLACK_TOKENS = 48  # a template's opening is in any cache, and caches count in blocks
_SLACK_SHARE = 0.05  # the lengths of a prompt's parts are estimates
_LEAST_ONGOING = 1 / 3  # the share of an app's histories that must go on, for all to be taken as conversations
_TOO_FEW_TO_JUDGE = 2
_IS_OPENER = (
    IS_REPLAYED & pl.col("api").is_in(GENERATING_APIS) & (pl.col("base").is_null() | pl.col("keep").eq_missing(0))
)
_HAS_REPLY = pl.col("added").list.eval(pl.element().struct["role"] == "assistant").list.any()


@dataclass(frozen=True)
class Priming:
    rows: list[Row] = field(default_factory=list)  # the requests, in the order in which they are needed
    warm: WarmPrefixes = field(default_factory=WarmPrefixes)
    tokens: dict[int, int] = field(default_factory=dict)  # by request of the trace: how much of its prompt is warm


@dataclass(frozen=True)
class _Opener:
    """A request that holds its whole conversation."""

    row: Row
    messages: tuple[
        TraceMessage, ...
    ]  # as blocks; the tools are one more message, at the start or after the system prompt
    known_blocks: int  # how many of its first blocks the trace has sent before

    @property
    def blocks(self) -> list[Block]:
        return [block for message in self.messages for block in message.blocks or ()]

    @property
    def history(self) -> tuple[TraceMessage, ...]:
        """Its messages up to the last reply that another message follows."""
        replies = [at for at, message in enumerate(self.messages[:-1]) if message.role == "assistant"]
        return self.messages[: max(replies, default=-1) + 1]


def plan_priming(survey: Survey, servers: int) -> Priming:
    """Where the trace has cached-token counts, they say what was warm. Otherwise its sessions' histories were."""
    has_counts = (survey.sent("cached_tokens").select(pl.max("cached_tokens")).collect().item() or 0) > 0
    openers = list(_openers(survey, has_counts=has_counts))
    joined = set() if has_counts else _joined_midway(survey, openers)
    priming = Priming()
    for opener in openers:
        blocks = opener.blocks
        if any(message.reply_to is not None for message in opener.row.added):
            continue  # its conversation began inside the trace
        if has_counts:
            blocks = blocks[: _cached_blocks(opener, priming.warm.blocks)]
        else:
            blocks = blocks[: sum(len(each.blocks or ()) for each in opener.history) * (opener.row.id in joined)]
        priming.warm.blocks.update(block.id for block in blocks)
    primed: list[set[int]] = [set() for _ in range(servers)]
    for opener in openers:
        if warm := list(takewhile(lambda block: block.id in priming.warm.blocks, opener.blocks)):
            tokens = priming.tokens[opener.row.id] = sum(block.tokens for block in warm)
            added = _with_text(opener, len(warm), priming.warm) if opener.row.options else _text_free(opener, len(warm))
            on_server = primed[opener.row.family % servers]
            if added and warm[-1].id not in on_server:
                on_server.update(block.id for block in warm)
                request = replace(opener.row, added=added, base=None, keep=None, status=None, lap=PRIMING_LAP)
                priming.rows.append(replace(request, input_tokens=tokens, family_size=1))
    return priming


def _openers(survey: Survey, *, has_counts: bool) -> Iterator[_Opener]:
    rows = _first_rows(survey, pl.col("cached_tokens") > _SLACK_TOKENS if has_counts else _HAS_REPLY)
    if rows is None:
        return
    with closing(block_scratch(0)) as scratch:
        as_blocks = BlockEncoder(secrets.token_bytes(32), scratch).convert(rows)
    blocks = blocks_of(as_blocks).filter(pl.lit(rows.select(IS_REPLAYED).to_series()).gather("row"))
    known = blocks.filter(~pl.col("block").is_first_distinct())["row"].to_numpy()
    is_opener = rows.select(_IS_OPENER).to_series()
    for row, messages, known_blocks in zip(
        rows.filter(is_opener).iter_rows(named=True),
        as_blocks["added"].filter(is_opener).to_list(),
        np.bincount(known, minlength=rows.height)[is_opener.to_numpy()].tolist(),
        strict=True,
    ):
        yield _Opener(as_row(row), as_row({"id": 0, "added": messages}).added, known_blocks)


def _first_rows(survey: Survey, may_be_warm: pl.Expr) -> pl.DataFrame | None:
    """The start of the trace, if any opener in it may have been warm."""
    trace, batches, rows_left = survey.trace, [], _MOST_ROWS
    early = pl.col("arrival_ns") < min(survey.until_ns, _WITHIN_NS)
    for batch in trace.batches():
        rows_left = min(rows_left, _MOST_TEXT_ROWS) if batch["options"].count() else rows_left
        batches.append(batch.filter(early).head(rows_left))
        rows_left -= batches[-1].height
        if batches[-1].height < batch.height or not rows_left:
            break
    rows = pl.concat(batches)
    if not rows.select((_IS_OPENER & may_be_warm).any()).item():
        return None
    return rows.with_columns(family=family_numbers(trace)[: rows.height])


def _cached_blocks(opener: _Opener, warm: set[int]) -> int:
    """How many of its blocks were cached from before the trace. 0 if the trace's own requests explain its hits."""
    cached, blocks = opener.row.cached_tokens or 0, opener.blocks
    known = blocks[: opener.known_blocks]
    # A prefix that an earlier request found cold cannot have been warm, and to cache it would give that one false hits.
    found_cold = sum(block.tokens for block in known if block.id not in warm)
    if cached - sum(block.tokens for block in known) <= max(_SLACK_TOKENS, found_cold):
        return 0
    # A block is warm as a whole or not at all, so a prompt that is one block says nothing of what it shared.
    ends = accumulate(block.tokens for block in blocks[:-1])
    return sum(end - block.tokens * _SLACK_SHARE <= cached + 1 for end, block in zip(ends, blocks, strict=False))


def _joined_midway(survey: Survey, openers: list[_Opener]) -> set[int]:
    """The openers whose replies the server really made. Few-shot examples and canned turns look much the same."""
    candidates = [opener for opener in openers if opener.history and opener.row.cached_tokens is None]
    if not candidates:
        return set()
    ongoing = _ongoing(survey, candidates)
    sequels: dict[object, set[object]] = defaultdict(set)
    for opener in candidates:
        sequels[_last_reply(opener)].add(_identity(opener.row.added[-1]))
    by_app: dict[int | None, list[Row]] = defaultdict(list)
    for opener in candidates:
        if len(sequels[_last_reply(opener)]) == 1:  # the same words in different conversations are canned
            has_system_prompt = opener.messages[0].role == "system"
            by_app[opener.blocks[0].id if has_system_prompt else None].append(opener.row)
    joined = set()
    for rows in by_app.values():
        goes_on = sum(row.id in ongoing for row in rows) >= _LEAST_ONGOING * len(rows)
        # Without text, a message has the role `assistant` mostly because it was a reply in a longer trace.
        is_cut = len(candidates) <= _TOO_FEW_TO_JUDGE and rows[0].options is None
        joined |= {row.id for row in rows if goes_on or is_cut or row.id in ongoing}
    return joined


def _ongoing(survey: Survey, candidates: list[_Opener]) -> set[int]:
    """Those that a later request continues with all of their history, as a conversation does."""
    replies = {opener.row.id: _last_reply_at(opener.row) for opener in candidates}
    later = survey.trace.columns("base", "keep").filter(pl.col("base").is_in(list(replies))).collect()
    return {base for base, keep in later.iter_rows() if keep is None or keep > replies[base]}


def _last_reply_at(row: Row) -> int:
    return max((at for at, message in enumerate(row.added[:-1]) if message.role == "assistant"), default=0)


def _last_reply(opener: _Opener) -> object:
    return _identity(opener.row.added[_last_reply_at(opener.row)])


def _identity(message: TraceMessage) -> object:
    return message.json or tuple(block.id for block in message.blocks or ())


def _text_free(opener: _Opener, warm_blocks: int) -> tuple[TraceMessage, ...]:
    """The messages of a request that caches so many blocks."""
    messages = []
    for message in opener.messages:
        if blocks := (message.blocks or [])[:warm_blocks]:
            messages.append(TraceMessage(message.role, blocks=blocks))
            warm_blocks -= len(blocks)
    return *messages, TraceMessage("user", blocks=[Block(0, 1)])


def _with_text(opener: _Opener, warm_blocks: int, warm: WarmPrefixes) -> tuple[TraceMessage, ...]:
    """The same for a request with text, whose warm messages are added to `warm`.

    It goes on to the end of the turn, since a tool call may not be left unanswered. A salt spoils that rest.
    """
    recorded, api = opener.row.added, APIS[opener.row.api]
    key, whole = NO_MESSAGES, 0
    for message, share in zip(recorded, _warm_shares(opener, warm_blocks), strict=False):
        read = api.read(loads(message.json or "null"), message.role)
        key = message_key(key, read)
        if share < 1:
            # The first message always gets an entry, which keeps the run's salt on the tools.
            if (share and read.role != "assistant") or not whole:
                warm.messages.setdefault(key, round(share * len(longest_text(read))))
            break
        warm.messages[key] = WHOLE
        whole += 1
    end = whole
    while end < len(recorded) and recorded[end].role != "assistant":
        end += 1
    while end and recorded[end - 1].role == "assistant":
        end -= 1
    return recorded[:end]


def _warm_shares(opener: _Opener, warm_blocks: int) -> list[float]:
    """For each recorded message, the share of it that is warm."""
    shares = []
    for message in opener.messages:
        blocks = message.blocks or []
        tokens, warm = (sum(block.tokens for block in some) for some in (blocks, blocks[: max(warm_blocks, 0)]))
        warm_blocks -= len(blocks)
        slack = min(max(_SLACK_TOKENS, _SLACK_SHARE * tokens), tokens / 2)
        is_last = message is opener.messages[-1]
        shares.append(1 if tokens - warm <= slack and not is_last else 0 if warm <= slack else warm / tokens)
    if opener.row.tools and len(shares) > 1:
        del shares[1 if plain_role(opener.row.added[0].role) == "system" else 0]
    return shares
