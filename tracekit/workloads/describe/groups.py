"""Measures a workload from a trace's threads."""

import math
from typing import Any

import numpy as np
import polars as pl
from scipy.optimize import brentq

from tracekit.common.limits import MAX_TOKENS
from tracekit.common.units import MS, SECOND, parse_time
from tracekit.workloads.describe.tables import as_count, as_time, classes_of, rounded, table_of
from tracekit.workloads.spec import Group, Prefix, Service, Stage, Subagents, Workload

_MOST_GROUPS = 12
_FEWEST_REQUESTS = 20  # in a group; fewer would describe single requests
_FEWEST_APART = 100  # requests, for a lead and its sub-agents each to have output lengths of their own
_FEWEST_SESSIONS = 10  # in each part of a group that is split
_FEWEST_REQUESTS_IN_PART = 2  # of a group that is split by opening; a lone request is left out, not described
_REUSING_SHARE = 0.25  # of an opening
_TEXTS_AT_ONCE = 20  # in a pool whose texts are replaced. It sets how soon one is used again, and not how often.
_FEWEST_STARTS = 30  # to tell how bursty they are
_POISSON_BURSTINESS = (0.8, 1.25)  # what that many Poisson gaps show by chance
_STAGES, _FEWEST_STAGED_STARTS = 12, 1000
_CHI_SQUARED_999 = 31.3  # with one degree of freedom fewer than the stages
_NOTABLE_SHARE = 0.002  # of all prompt tokens; openings that give fewer hits than this are not described
_LASTING_HIT_SHARE = 0.97  # a text that is found this often is as good as never replaced
_SHORT_TURNS = 0.2  # if this many turns grow by less than the reply before them, replies are not kept whole
_HEADROOM = 1.05  # over the longest request, so that the limit is not that request's own length

_IS_LEAD = pl.col("thread") == pl.col("lead")
_OPENS_SESSION = pl.col("is_opener") & _IS_LEAD
_REUSED = (pl.col("shared") - pl.col("lasting")).clip(0)


def measured_workload(requests: pl.DataFrame, duration_ns: int, *, by_opening: bool) -> Workload:
    """With `by_opening`, sessions that open with a long prompt are kept apart from those that do not."""
    service = _service(requests)
    stages = _stages(requests, duration_ns)
    models = requests["model"].drop_nulls().unique(maintain_order=True).to_list()
    numbered = {name: f"model-{number}" for number, name in enumerate(models, 1)} if len(models) > 1 else {}
    requests = requests.with_columns(
        pl.col("model").replace_strict(numbered, default=None, return_dtype=pl.String),
        pause_ns=pl.coalesce(
            "think_ns", pl.col("gap_ns") - _service_ns(service, pl.col("previous_output_tokens"))
        ).clip(0),
    )
    parts = _named(requests, by_opening=by_opening).sort("name", maintain_order=True).partition_by("name", as_dict=True)
    groups = [_group(str(name), rows, requests.height, stages) for (name,), rows in parts.items()]
    rate = None if stages else rounded(requests.height * SECOND / duration_ns)
    return Workload(groups=groups, rate=rate, stages=stages, service=service, keep_history=True)


def _named(requests: pl.DataFrame, *, by_opening: bool) -> pl.DataFrame:
    """Adds `name`, that of the group which each request's session falls in. Groups are numbered by size."""
    sessions = requests.group_by("lead", maintain_order=True).agg(
        pl.first("group", "model"),
        requests=pl.len(),
        opening=pl.first("prompt_tokens").log(),
        reuses=_REUSED.first() > _REUSING_SHARE * pl.first("prompt_tokens"),
    )
    size = pl.sum("requests").over("group", "model").cast(pl.Int64)
    sessions = sessions.with_columns(size=size, earliest=pl.first("lead").over("group", "model"))
    sessions = sessions.with_columns(rank=pl.struct(-pl.col("size"), "earliest").rank("dense"))
    # The last number takes all the small groups. If even together they are too small, they join the one before.
    is_large = (pl.col("size") >= _FEWEST_REQUESTS) & (pl.col("rank") <= _MOST_GROUPS)
    last = is_large.cast(pl.UInt32).mul(pl.col("rank")).max() + (
        pl.col("requests").filter(~is_large).sum() >= _FEWEST_REQUESTS
    )
    sessions = sessions.with_columns(name=pl.format("group-{}", pl.min_horizontal("rank", last).clip(1)))
    # Sessions that reuse a document are unlike the others in length too, so they are a group of their own.
    reusing = pl.sum("reuses").over("name")
    is_split = (reusing >= _FEWEST_SESSIONS) & (pl.len().over("name") - reusing >= _FEWEST_SESSIONS)
    sessions = sessions.with_columns(
        name=pl.when(is_split, "reuses").then(pl.col("name") + "-reusing").otherwise("name")
    )
    if by_opening:
        is_long = pl.col("opening") > pl.mean("opening").over("name")
        sessions = sessions.with_columns(name=pl.when(is_long).then(pl.col("name") + "-long").otherwise("name"))
        sessions = sessions.filter(pl.sum("requests").over("name") >= _FEWEST_REQUESTS_IN_PART)
    return requests.join(sessions.select("lead", "name"), on="lead", maintain_order="left")


def _group(name: str, rows: pl.DataFrame, all_requests: int, stages: list[Stage]) -> Group:
    own, helpers = rows.filter(_IS_LEAD), rows.filter(~_IS_LEAD)
    own_outputs, helper_outputs = own["output_tokens"], helpers["output_tokens"]
    if min(own.height, helpers.height) < _FEWEST_APART:
        own_outputs = helper_outputs = rows["output_tokens"]
    burstiness = _burstiness(rows.filter(_OPENS_SESSION)["arrival_ns"], stages)
    return Group(
        name=name,
        share=rounded(100 * rows.height / all_requests),
        arrivals="poisson" if burstiness is None else "gamma",
        burstiness=burstiness,
        pattern="sequential" if (rows["parent"] >= 0).any() or rows["is_opener"].all() else "independent",
        live_replies=_has_live_replies(rows),
        subagents=_subagents(own, helpers, helper_outputs) if helpers.height else None,
        **_conversation(own, own_outputs),
    )


def _has_live_replies(rows: pl.DataFrame) -> bool:
    """Whether later turns find most of the reply before them in the ideal cache. Traces of block ids do not show it."""
    found = (pl.col("hit_tokens") - pl.col("previous_prompt_tokens")).clip(0).sum()
    return bool(rows.select(2 * found >= pl.sum("previous_output_tokens")).item())


def _subagents(own: pl.DataFrame, helpers: pl.DataFrame, outputs: pl.Series) -> Subagents:
    """Those that other sub-agents started are taken as the lead's own."""
    started = helpers["caller"].drop_nulls().value_counts()["count"]
    may_start_any = max(own.height - int(own["is_opener"].sum()), 1)
    at_once = started * max(len(started) / may_start_any, 1)
    probability = min(rounded(len(started) / may_start_any), 1)
    return Subagents(probability=probability, count=classes_of(at_once), **_conversation(helpers, outputs))


def _conversation(rows: pl.DataFrame, outputs: pl.Series) -> dict[str, Any]:
    openers, later = rows.filter("is_opener"), rows.filter(~pl.col("is_opener"))
    prefixes, first_message = _openings(openers, int(rows["prompt_tokens"].sum()))
    keys: dict[str, Any] = {
        "model": rows["model"].mode().sort().first(),
        "turns": classes_of(rows["thread"].value_counts()["count"]),
        "first_message_tokens" if later.height else "message_tokens": table_of(first_message),
        "prefixes": prefixes,
    }
    if outputs.count():
        keys["output_tokens"] = table_of(outputs.clip(1))
    if later.height:
        growth = later["prompt_tokens"] - later["previous_prompt_tokens"]
        reply = later["previous_output_tokens"].fill_null(0)
        keys["reply_kept"] = kept = round(min((growth / reply.clip(1)).quantile(_SHORT_TURNS) or 0, 1.0), 2)
        keys["message_tokens"] = table_of((growth - kept * reply).clip(1))
        keys["think_time"] = table_of(later["pause_ns"].fill_null(0), as_time)
        longest = rows.select((pl.col("prompt_tokens") + pl.col("output_tokens").fill_null(0)).max()).item()
        keys["context_limit"] = int(min(rounded(_HEADROOM * longest + 2, digits=2), MAX_TOKENS))
    return keys


def _openings(openers: pl.DataFrame, all_tokens: int) -> tuple[list[Prefix], pl.Series]:
    """The pools that threads open with, and the length of the rest of each opening."""
    prefixes, rest = [], openers["prompt_tokens"].cast(pl.Float64)
    if openers["lasting"].sum() > _NOTABLE_SHARE * all_tokens:
        prefixes.append(lasting := _lasting_pool(openers))
        rest -= openers["lasting"].mean() if isinstance(lasting.tokens, int) else openers["lasting"]
    reused, hits = openers.select(_REUSED, (pl.col("hit_tokens") - pl.col("lasting")).clip(0))
    if hits.sum() > _NOTABLE_SHARE * all_tokens:
        # Where only some of these threads reuse a text, all are given a part of one, so that lengths keep their spread.
        is_usual = (reused > 0).mean() > 0.9  # type: ignore[operator]
        lengths = reused.clip(1) if is_usual else pl.Series([reused.mean()] * len(reused))
        prefixes.append(_passing_pool(lengths, float(hits.sum()) / float(reused.sum())))
        rest -= lengths if prefixes[-1].uses else lengths.mean()
    return prefixes, rest.clip(1)


def _lasting_pool(openers: pl.DataFrame) -> Prefix:
    """Popular prefixes, such as system prompts. All get the mean length, or the most popular one's would be luck."""
    picks = openers.filter(pl.col("lasting") > 0)["prefix"].value_counts(sort=True)["count"].to_numpy()
    ranks = np.log(np.arange(1, len(picks) + 1))
    skew = -np.polyfit(ranks, np.log(picks), 1, w=np.sqrt(picks))[0] if len(picks) > 1 else 0
    tokens = as_count(openers.select(pl.mean("lasting")).item())
    return Prefix(tokens=tokens, count=len(picks), skew=float(np.clip(round(skew, 1), 0, 20)))


def _passing_pool(lengths: pl.Series, hit_share: float) -> Prefix:
    """Texts that a few threads share, such as a document or a history that was edited."""
    if hit_share >= _LASTING_HIT_SHARE:
        return Prefix(tokens=as_count(lengths.to_numpy().mean()), role="user")
    # A text is picked a Poisson number of times, and all but the first of them are hits.
    uses = brentq(lambda uses: 1 + math.expm1(-uses) / uses - max(hit_share, 0.01), 1e-3, 1e3)
    return Prefix(tokens=table_of(lengths), count=_TEXTS_AT_ONCE, uses=rounded(uses), role="user")


def _service(requests: pl.DataFrame) -> Service:
    """As recorded; or else the usual server, made quick enough that few turns would come before their reply."""
    decode_ns = (pl.col("duration_ns") - pl.col("ttft_ns").fill_null(0)) / pl.col("output_tokens").clip(1)
    usual = Service()
    room = pl.col("gap_ns") / _service_ns(usual, pl.col("previous_output_tokens"))
    ttft_ns, tpot_ns, factor = requests.select(
        pl.median("ttft_ns"), tpot=decode_ns.median(), factor=room.quantile(0.05).clip(0.01, 1).fill_null(1)
    ).row(0)
    ttft_ns = ttft_ns or parse_time(usual.ttft, "") * factor
    tpot_ns = tpot_ns or parse_time(usual.tpot, "") * factor
    return Service(ttft=as_time(max(ttft_ns, MS)), tpot=as_time(np.clip(tpot_ns, 0, 10 * SECOND)))


def _service_ns(service: Service, output_tokens: pl.Expr) -> pl.Expr:
    return parse_time(service.ttft, "") + parse_time(service.tpot, "", zero_ok=True) * (
        output_tokens.fill_null(1) - 1
    ).clip(0)


def _stages(requests: pl.DataFrame, duration_ns: int) -> list[Stage]:
    """None where sessions start at one rate, or are too few to tell."""
    starts = requests.filter(_OPENS_SESSION)["arrival_ns"].to_numpy()
    counts = np.histogram(starts, _STAGES, (0, duration_ns))[0]
    if len(starts) < _FEWEST_STAGED_STARTS or counts.var() * _STAGES / counts.mean() < _CHI_SQUARED_999:
        return []
    rates = counts / counts.mean() * requests.height * SECOND / duration_ns
    return [Stage(duration=as_time(duration_ns / _STAGES), rate=rounded(rate)) for rate in rates]


def _burstiness(starts_ns: pl.Series, stages: list[Stage]) -> float | None:
    """Of session starts, beyond what the stages explain. None for Poisson."""
    starts = starts_ns.to_numpy()
    if stages:
        edges_ns = np.arange(len(stages) + 1) * float(parse_time(stages[0].duration, ""))
        starts = np.interp(starts, edges_ns, np.cumsum([0, *(stage.rate for stage in stages)]))
    gaps = np.diff(starts)
    if len(starts) < _FEWEST_STARTS or not gaps.any():
        return None
    burstiness = float(gaps.std() / gaps.mean())
    least, most = _POISSON_BURSTINESS
    return None if least <= burstiness <= most else rounded(np.clip(burstiness, 0.01, 20), digits=2)
