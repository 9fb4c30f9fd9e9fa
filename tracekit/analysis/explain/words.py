"""Each cause as the end of a sentence that begins "So much of the lost time was spent"."""

from tracekit.analysis.explain.details import Details
from tracekit.analysis.explain.figures import Cause
from tracekit.analysis.render.view import counted, moment
from tracekit.common.units import SECOND, format_time

_ONE_PROMPT_SHARE = 0.8  # of the time behind prefills, from which the others are not worth a word
_MAIN_PROMPT_SHARE = 0.2


def spent(cause: Cause, details: Details, ordinary_prompt_tokens: int, replicas: int) -> str:
    engine = f"replica {details.replica}" if replicas > 1 else "the engine"
    match cause:
        case "own_prefill":
            return (
                f"on a long prompt: {details.tokens:,} tokens, where it is usual to compute {ordinary_prompt_tokens:,}"
            )
        case "cache_miss":
            return (
                f"computing prefixes again that an ideal cache holds: {details.tokens:,} tokens of "
                f"{counted(details.count or 0, 'request')} in all"
            )
        case "other_prefill":
            return _behind_prefills(details, engine)
        case "queue" if details.limit == "batch":
            return f"waiting for a place in the batch, which never held more than {details.count:,}"
        case "queue" if details.limit == "kv_cache":
            return f"waiting for room in the KV cache, which was full at about {details.tokens:,} tokens of context"
        case "queue":
            return f"waiting for a place, while up to {counted(details.count or 0, 'request')} ran"
        case "batch":
            return f"in batches of about {details.count:,}, whose steps took {(details.factor or 1) - 1:.0%} longer"
        case "preempted":
            return f"on preemption: a request left the batch and came back {counted(details.count or 0, 'time')} in all"
        case "pause":
            others = f", the worst of {details.count:,} pauses" if (details.count or 0) > 1 else ""
            length = format_time((details.to_ns or 0) - (details.from_ns or 0))
            return f"while {engine} made no step for anyone: for {length}, {_when(details)}{others}"
        case "slow_replica":
            return f"on {engine}, whose steps took {details.factor:.1f}x as long as the others'"
    return "on something that the steps do not show"


def _behind_prefills(details: Details, engine: str) -> str:
    session = "" if details.session is None else f", session {details.session}"
    prompt = f"{details.tokens:,}-token prompt (request {details.request}{session})"
    share = details.request_share or 0
    if share >= _ONE_PROMPT_SHARE:
        return f"behind one {prompt}, which held {engine} {_when(details)}"
    if share >= _MAIN_PROMPT_SHARE:
        return f"behind other requests' prefills, {share:.0%} of that behind one {prompt}, {_when(details)}"
    return "behind the prefills of many other requests"


def _when(details: Details) -> str:
    return f"from {(details.from_ns or 0) / SECOND:,.1f} to {moment((details.to_ns or 0) / SECOND)}"
