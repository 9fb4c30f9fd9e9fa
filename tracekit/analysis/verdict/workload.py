"""The workload verdict: did the server do the work that the trace recorded?"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypedDict

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.render.view import counted, number, percent
from tracekit.run.schema import RunInfo

Note = tuple[str, str]
"""A kind for programs, and a text for people."""

_MOST_DRIFT = 0.05  # of prompt or reply tokens, in a faithful run
_NOTED_DRIFT = 0.03
_ESTIMATE_ERROR = 0.35  # how far a count made from a text's length can be from a tokenizer's
_LEAST_COMPARED = 0.9  # the share of the requests that a pass must rest on
_SALT_TOKENS = 12  # four words each in the first message, the first tool and a lap's mark
_MOST_EXCESS_HITS = 0.05  # as a share of prompt tokens
_TEMPLATE_TOKENS = 48  # a chat template's own opening is in any server's cache
_SPLIT_ERROR = 0.5  # with text, only a whole prompt's length is known, and the lengths of its parts are estimates
_FIRST_REQUESTS = 20
_WARM_SHARE = 0.1  # of the first prompts' new tokens
_CUT_SHARE, _CUT_TOKENS = 0.85, 32  # a cut prompt is shorter than expected by both
_SEVERAL_TOKENS = 1.25
_MERGE_TOKENS = ("vllm", "sglang")

_BY_SERVER = pl.col("tokens_source") == "server"
_PROMPT, _TRACED_PROMPT = pl.col("input_tokens"), pl.col("asked_input_tokens")
# Runs of release 0.1 have only the length that a reply was held to.
_REPLY, _TRACED_REPLY = pl.col("output_tokens"), pl.coalesce("recorded_output_tokens", "asked_output_tokens")


class WorkloadFigures(TypedDict):
    words: str
    input_drift: float | None  # the server's count over the trace's, less 1
    output_drift: float | None
    excess_hit_ratio: float | None  # cached tokens beyond what the trace allows, over prompt tokens
    cut_prompts: int
    short_replies: int  # than the length that they were held to
    tokens_per_chunk: float | None
    estimated_requests: int
    left_out: list[str]


@dataclass(frozen=True)
class WorkloadVerdict:
    verdict: Literal["faithful", "differs"] | None
    figures: WorkloadFigures
    warm_at_start: bool | None
    notes: list[Note]


@dataclass(frozen=True)
class _Totals:
    """One side of the work, over the requests for which both the server and the trace gave a count."""

    requests: int
    seen: float
    traced: float

    @property
    def drift(self) -> float | None:
        return self.seen / self.traced - 1 if self.traced else None

    def is_off_by(self, share: float, *, spare_tokens: int = 0) -> bool:
        """Each request may be `spare_tokens` longer besides."""
        most = self.traced * (1 + share) + spare_tokens * self.requests
        return not self.traced * (1 - share) <= self.seen <= most


def judge_workload(requests: pl.DataFrame, info: RunInfo) -> WorkloadVerdict:
    measured = metrics.without_batches(requests.filter("measured"))
    ok = measured.filter(metrics.is_ok())
    prompts, replies = _totals(ok, _PROMPT, _TRACED_PROMPT), _totals(ok, _REPLY, _TRACED_REPLY)
    # An estimate has to be far off before it shows a short reply.
    is_short = pl.col("asked_output_tokens") * pl.when(_BY_SERVER).then(1).otherwise(0.5) > _REPLY
    per_chunk = _totals(ok, _REPLY - pl.col("hidden_tokens").fill_null(0), pl.col("output_chunks"))
    figures = WorkloadFigures(
        words="",
        input_drift=prompts.drift,
        output_drift=replies.drift,
        excess_hit_ratio=_excess_hits(ok, info, among=_PROMPT),
        cut_prompts=_cut_prompts(ok, info),
        short_replies=ok.select(is_short.sum()).item(),
        tokens_per_chunk=per_chunk.seen / per_chunk.traced if per_chunk.traced else None,
        estimated_requests=ok.select((~_BY_SERVER).sum()).item(),
        left_out=info.left_out,
    )
    verdict: Literal["faithful", "differs"] | None
    if info.recording:
        figures["words"] = "Nothing was replayed, so the trace is the work that the server did."
        return WorkloadVerdict(None, figures, None, list(_about_the_counts(info, prompts, figures)))
    if differences := list(_differences(ok, info, prompts, replies, figures)):
        verdict, figures["words"] = "differs", f"The server did other work than the trace's: {'; '.join(differences)}."
    elif doubt := _doubt(measured, prompts, replies):
        verdict, figures["words"] = None, f"It is not known whether the server did the trace's work: {doubt}."
    else:
        drifts = f"prompt tokens {prompts.drift:+.1%}, reply tokens {replies.drift:+.1%}"
        verdict, figures["words"] = "faithful", f"The server did the trace's work: {drifts}."
    first = ok.filter(pl.col("turn") == 1).bottom_k(_FIRST_REQUESTS, by="sent_ns")
    surplus = _excess_hits(first, info, among=_PROMPT - _ideal_hits())
    is_warm = None if surplus is None else surplus > _WARM_SHARE
    notes = [*_about_the_bodies(info), *_about_the_counts(info, prompts, figures), *_about_the_server(info, figures)]
    if is_warm:
        mend = "" if info.salt else " --salt auto keeps runs apart."
        text = f"The cache was already warm at the start: it held prompts that this run had not yet sent.{mend}"
        notes.append(("cache", text))
    return WorkloadVerdict(verdict, figures, is_warm, notes)


def _totals(ok: pl.DataFrame, seen: pl.Expr, traced: pl.Expr, among: pl.Expr = _BY_SERVER) -> _Totals:
    pairs = ok.lazy().filter(among, seen.is_not_null(), traced > 0)
    return _Totals(*pairs.select(requests=pl.len(), seen=seen.sum(), traced=traced.sum()).collect().row(0))


def _differences(
    ok: pl.DataFrame, info: RunInfo, prompts: _Totals, replies: _Totals, figures: WorkloadFigures
) -> Iterator[str]:
    allowed = _ESTIMATE_ERROR if info.trace.estimated_tokens else _MOST_DRIFT
    if prompts.is_off_by(allowed, spare_tokens=_SALT_TOKENS):
        yield f"prompt tokens {prompts.drift:+.1%}"
    elif figures["cut_prompts"]:
        yield f"it cut {counted(figures['cut_prompts'], 'prompt')}"
    estimated = _totals(ok, _REPLY, _TRACED_REPLY, among=~_BY_SERVER)
    if replies.is_off_by(allowed):
        yield f"reply tokens {replies.drift:+.1%}{_why_replies_differ(ok, info)}"
    elif estimated.traced > replies.traced and estimated.is_off_by(2 * _ESTIMATE_ERROR):
        yield f"reply tokens about {estimated.drift:+.0%}"
    if (excess := figures["excess_hit_ratio"] or 0) > _MOST_EXCESS_HITS:
        yield f"{percent(excess)} of prompt tokens were cache hits that the trace does not allow"


def _why_replies_differ(ok: pl.DataFrame, info: RunInfo) -> str:
    held = _totals(ok, _REPLY, _TRACED_REPLY, among=_BY_SERVER & pl.col("asked_output_tokens").is_not_null())
    if info.options.get("output_length") != "recorded" or held.is_off_by(_MOST_DRIFT):
        return ""
    return " (replies with tools or a format stop by themselves; --output-length forced holds those with tools too)"


def _doubt(measured: pl.DataFrame, prompts: _Totals, replies: _Totals) -> str | None:
    """Why a run that shows no difference still cannot be called faithful."""
    asked = measured.select((~metrics.is_cut_off()).sum()).item()
    compared = min(prompts.requests, replies.requests)
    if not compared or compared < _LEAST_COMPARED * asked:
        return f"{compared:,} of {counted(asked, 'request')} ended ok with token counts from both server and trace"
    if prompts.is_off_by(_MOST_DRIFT, spare_tokens=_SALT_TOKENS) or replies.is_off_by(_MOST_DRIFT):
        return "the trace's token counts are only estimates"
    return None


def _ideal_hits() -> pl.Expr:
    """What the trace lets a cache hold of a prompt, in the server's own tokens."""
    traced = pl.max_horizontal("ideal_cached_tokens", "recorded_cached_tokens")
    is_known = pl.col("ideal_cached_tokens").is_not_null() & (_TRACED_PROMPT > 0)
    return pl.when(is_known).then(traced * _PROMPT / _TRACED_PROMPT)


def _excess_hits(ok: pl.DataFrame, info: RunInfo, *, among: pl.Expr) -> float | None:
    """Hits beyond what the trace allows, as a share of the tokens `among`.

    Sums are compared, not single requests: of those that share a prefix, any may be the first to reach the server.
    """
    ideal = _ideal_hits()
    allowed = ideal + _TEMPLATE_TOKENS
    if not info.trace.generated_prompts:
        allowed += _SPLIT_ERROR * ideal * (1 - ideal / _PROMPT)
    known = ok.lazy().filter(ideal.is_not_null(), pl.col("cached_tokens").is_not_null(), _PROMPT > 0)
    sums = known.select(requests=pl.len(), excess=(pl.col("cached_tokens") - allowed).sum(), whole=among.sum())
    requests, excess, whole = sums.collect().row(0)
    return float(max(excess, 0) / max(whole, 1)) if requests else None


def _cut_prompts(ok: pl.DataFrame, info: RunInfo) -> int:
    """Prompts that were counted short, where their whole length would have passed the server's context."""
    lengths = ok.select(_PROMPT, _TRACED_PROMPT, "tokens_source").filter(_BY_SERVER, _PROMPT > 0, _TRACED_PROMPT > 0)
    # Another tokenizer or template changes the count of every prompt. The shortest, which were not cut, show how.
    shortest = lengths.filter(_TRACED_PROMPT.le(_TRACED_PROMPT.quantile(0.25)))
    expected = _TRACED_PROMPT * (shortest.select((_PROMPT / _TRACED_PROMPT).median()).item() or 1)
    if info.trace.generated_prompts and info.target.templates:  # these were sized by the server's own count
        expected = _TRACED_PROMPT
    # A server that does not state its context shows it in the longest prompt that it counted.
    context = pl.lit(info.target.context_tokens) if info.target.context_tokens else _PROMPT.max() / _CUT_SHARE
    is_short = _PROMPT.lt(_CUT_SHARE * expected) & _PROMPT.lt(expected - _CUT_TOKENS)
    return int(lengths.select((is_short & (expected > context)).sum()).item())


def _about_the_bodies(info: RunInfo) -> Iterator[Note]:
    for recorded, used in info.target.fallbacks.items():
        yield "api", f"The server does not take the trace's {recorded} requests, so they went to its {used} API."
    if info.left_out:
        yield "left_out", f"Recorded, but not sent: {'; '.join(info.left_out)}."


def _about_the_counts(info: RunInfo, prompts: _Totals, figures: WorkloadFigures) -> Iterator[Note]:
    if figures["estimated_requests"]:
        whose = counted(figures["estimated_requests"], "request")
        yield "estimate", f"The server gave no usage for {whose}, so token counts, token rates and TPOT are estimates."
    if figures["cut_prompts"]:
        whose = counted(figures["cut_prompts"], "prompt")
        yield "cut_prompts", f"The server counted {whose} far shorter than sent, as if cut to fit its context."
    elif prompts.is_off_by(_NOTED_DRIFT, spare_tokens=_SALT_TOKENS):
        cause = "are estimates" if info.trace.estimated_tokens else "may be from another tokenizer or chat template"
        yield "drift", f"By the server's count, prompts drift {prompts.drift:+.1%} from the trace's, which {cause}."
    if figures["short_replies"]:
        total = f" ({figures['output_drift']:+.1%} output tokens in all)" if figures["output_drift"] else ""
        whose = counted(figures["short_replies"], "request")
        yield "short_replies", f"The reply to {whose} was shorter than asked{total}, so the server did less work."


def _about_the_server(info: RunInfo, figures: WorkloadFigures) -> Iterator[Note]:
    if info.trace.generated_prompts and not info.options.get("corpus"):
        per_chunk, speculative = figures["tokens_per_chunk"] or 0, info.target.engine.speculative
        harm = "the decode figures are not representative, as the prompts were random words. Give text with --corpus."
        if speculative:
            yield "decode", f"The server uses speculative decoding, so {harm}"
        # A server that lags merges tokens too, so the chunks count only where it does not say what it does.
        elif speculative is None and info.target.server not in _MERGE_TOKENS and per_chunk > _SEVERAL_TOKENS:
            yield "decode", f"The server sent {number(per_chunk)} tokens a chunk. If it decodes speculatively, {harm}"
    for url in info.target.mixed_metrics:
        yield (
            "metrics",
            f"The metrics of {url} came from one replica after another, so they are left out. "
            "Name each replica with --metrics-url.",
        )
