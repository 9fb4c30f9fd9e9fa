"""What a replay needs to know of its trace beforehand."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import polars as pl

from tracekit.common.errors import InputError
from tracekit.common.jsonio import loads
from tracekit.common.units import SECOND
from tracekit.replayer.driver.feed import KIND
from tracekit.replayer.driver.order import rows_at
from tracekit.replayer.options import ReplayOptions
from tracekit.replayer.plan import Row, body_kind, template_key
from tracekit.trace.graph import positions_of
from tracekit.trace.history import IS_REPLAYED, conversation
from tracekit.trace.read import Trace
from tracekit.wire.apis import APIS, DEFAULT_API

_SAMPLES = 2  # of each kind of body, so that one bad request does not speak for its kind
_ESTIMATED_SHARE = 0.1  # of the requests, from which a trace's counts as a whole are only estimates


@dataclass(frozen=True)
class Kind:
    """The requests of one recorded API and model. The figures are of those that are planned within the duration."""

    api: str
    model: str | None
    requests: int
    output_tokens: int
    longest_prompt: int
    longest_exchange: int
    estimated: int  # requests with text whose counts are estimates
    has_generated: bool

    @property
    def key(self) -> str:
        return template_key(self.api, self.model)


@dataclass
class BodyKind:
    """Recorded bodies that a server will accept or refuse alike."""

    api: str
    model: str | None
    name: str  # by `body_kind`
    options: dict[str, Any]  # of one of them
    requests: int = 0
    samples: list[tuple[bool, int, int]] = field(default_factory=list)  # whether it failed, its length, its position


class Survey:
    def __init__(self, trace: Trace, options: ReplayOptions) -> None:
        self.trace = trace
        self._only: list[str] | None = None
        duration_ns = options.time_ns("duration")
        self.until_ns = duration_ns * options.speed_factor if duration_ns and not options.concurrency else math.inf
        with trace.reading():
            # A quick server makes a turn due before its time, so any row of a session that has begun may be sent.
            arrivals = trace.columns("arrival_ns").collect().to_series().to_numpy()
            self._may_be_sent = (arrivals[trace.families] if options.mode == "closed" else arrivals) < self.until_ns
            self.kinds = self._kinds()
            # With these, every column has been read once, so no damage is first met in mid-run.
            rest = trace.columns("options", "tools", "reply", "group", "measured")
            has_json = rest.select(pl.all().max()).collect(engine="streaming").row(0)[:2] != (None, None)
        self.requests = sum(kind.requests for kind in self.kinds)
        if not self.requests:
            raise InputError(f"{trace.name} has no request to send{' within --duration' if duration_ns else ''}.")
        self.has_estimated_tokens = sum(kind.estimated for kind in self.kinds) > _ESTIMATED_SHARE * self.requests
        planned_s = min(self.until_ns, trace.duration_ns) / options.speed_factor / SECOND
        self.output_tokens_per_s = sum(kind.output_tokens for kind in self.kinds) / max(planned_s, 1)
        trace.check_prompts()
        self.body_kinds = self._body_kinds() if has_json else []

    def only(self, kinds: list[Kind]) -> "Survey":
        """The same, of some kinds of request."""
        if kinds == self.kinds:
            return self
        part, keys = copy(self), [kind.key for kind in kinds]
        part._only, part.kinds, part.requests = keys, kinds, sum(kind.requests for kind in kinds)
        part.body_kinds = [kind for kind in self.body_kinds if template_key(kind.api, kind.model) in keys]
        return part

    def sent(self, *columns: str) -> pl.LazyFrame:
        """Some columns of the rows that are planned within the duration."""
        rows = self.trace.columns(*{*columns, "arrival_ns", "status", "api", "model"})
        if self._only is not None:
            rows = rows.filter(KIND.is_in(self._only))
        return rows.filter(IS_REPLAYED, pl.col("arrival_ns") < self.until_ns).select(columns)

    def first_row(self) -> Row:
        first = self.trace.columns("status").select(IS_REPLAYED.arg_max()).collect().item()
        return self.whole_rows([first])[0]

    def whole_rows(self, positions: Sequence[int]) -> list[Row]:
        """The rows at these positions, each with its whole conversation in place of a base."""
        by_id: dict[int, dict[str, Any]] = {}
        wanted = np.array(positions, np.int64)
        while len(wanted):
            rows = rows_at(self.trace, wanted)
            by_id |= {row["id"]: row for row in rows.iter_rows(named=True)}
            wanted = self._with_their_bases(set(rows["base"].drop_nulls()) - by_id.keys())
        chosen = [by_id[int(self.trace.ids[position])] for position in positions]
        return [as_row(row | {"added": conversation(row, by_id), "base": None, "keep": None}) for row in chosen]

    def _with_their_bases(self, ids: set[int]) -> Any:
        """The positions of these rows, and of all that they continue by a stored `base`."""
        if ids:
            stored = self.trace.columns("base").with_columns(id=self.trace.ids).drop_nulls().collect()
            last = ids
            while last := set(stored.filter(pl.col("id").is_in(list(last)))["base"]) - ids:
                ids = ids | last
        return positions_of(np.array(list(ids), np.int64), self.trace.ids)

    def _kinds(self) -> list[Kind]:
        columns = ("arrival_ns", "status", "api", "model", "input_tokens", "output_tokens", "tokens_source", "options")
        is_planned, has_text = pl.col("arrival_ns") < self.until_ns, pl.col("options").is_not_null()
        prompt, reply = (pl.col(name).fill_null(0) * is_planned for name in ("input_tokens", "output_tokens"))
        rows = self.trace.columns(*columns)
        if not self._may_be_sent.all():
            rows = rows.filter(pl.Series(self._may_be_sent))
        kinds = (
            rows.filter(IS_REPLAYED)
            .group_by(pl.col("api").fill_null(DEFAULT_API.name), "model")
            .agg(
                requests=is_planned.sum(),
                output_tokens=reply.sum(),
                longest_prompt=prompt.max(),
                longest_exchange=(prompt + reply).max(),
                estimated=(is_planned & has_text & pl.col("tokens_source").eq_missing("estimate")).sum(),
                has_generated=(~has_text).any(),
            )
            .sort("requests", "api", "model", descending=True)
        )
        return [Kind(*values) for values in kinds.collect(engine="streaming").iter_rows()]

    def _body_kinds(self) -> list[BodyKind]:
        """Most common first. A later turn is a kind of its own, since it holds replies and tool results."""
        kinds: dict[tuple[str, str | None, bool], BodyKind] = {}
        read = 0
        for batch in self.trace.batches(generate=False):
            may_be_sent = pl.Series(self._may_be_sent[read : read + batch.height])
            rows = batch.with_row_index("position", read).filter(may_be_sent, IS_REPLAYED).drop_nulls("options")
            read += batch.height
            rows = rows.select(
                *("api", "model", "options", pl.col("tools").is_not_null(), pl.col("base").is_not_null()),
                *(pl.col("status").eq_missing("failed"), pl.col("input_tokens").fill_null(0), "position"),
            )
            named: dict[tuple[str, str, bool], str] = {}
            for api, model, options, has_tools, is_later, *sample in rows.iter_rows():
                if (name := named.get((api, options, has_tools))) is None:
                    name = named[api, options, has_tools] = body_kind(api, loads(options), has_tools=has_tools)
                if (kind := kinds.get((name, model, is_later))) is None:
                    kind = kinds[name, model, is_later] = BodyKind(api, model, name, loads(options))
                kind.requests += 1
                kind.samples = sorted([*kind.samples, tuple(sample)])[:_SAMPLES]
        return sorted(kinds.values(), key=lambda kind: -kind.requests)

    def chains_replies(self, api: str) -> bool:
        """Whether any body of this API names a stored reply in place of its history."""
        return any(kind.api == api and APIS[api].previous_reply(kind.options) for kind in self.body_kinds)

    def can_convert(self, api: str) -> bool:
        """Token ids and lists of prompts have no form in another API."""
        return all(APIS[api].unsplit_prompt(kind.options) is None for kind in self.body_kinds if kind.api == api)


def as_row(columns: dict[str, Any]) -> Row:
    return msgspec.convert(columns, Row)
