"""An explanation on one screen: the causes and their remedies, then the requests and replicas behind them."""

from collections.abc import Iterator

from tracekit.analysis.explain.causes import how_much
from tracekit.analysis.explain.figures import CauseShare, ExplainFigures, WhySlow
from tracekit.analysis.render.view import Line, Table, View, counted, moment

_SHOWN_SHARE, _REMEDIED_SHARE = 0.03, 0.15
_SHOWN_REQUESTS = 5
_REPLICA_SOURCES = {
    "header": "Replicas are named by the response header.",
    "url": "Each URL is one replica.",
    "ticks": "Replicas were told apart by which streams tick together. --replica-header is surer, where there is one.",
}


def explain_view(figures: ExplainFigures) -> View:
    parts: list[Line | Table] = [_headline(figures), *_causes(figures)]
    if figures["story"]:
        parts.append(Line("", ""))
        parts += (Line(f"{event['at_s']:,.2f} s", event["words"]) for event in figures["story"])
    elif figures["finding"] != "cannot_see_steps":
        if left_out := figures["left_out_requests"]:
            parts.append(Line("note", f"Left out: {counted(left_out, 'request')} that streamed nothing.", "warn"))
        if lost := figures["unrecorded_requests"]:
            words = f"The recording lost {counted(lost, 'request')}. Their prefills may show as pause or unknown."
            parts.append(Line("note", words, "warn"))
        parts += [_slowest(figures)] if figures["slowest"] else []
        parts.append(_replicas(figures))
    return View(_title(figures), parts)


def why_slow_line(why: WhySlow) -> list[Line]:
    """The report's one line, if there is a culprit."""
    return [Line("why slow", f'{why["words"]} "tracekit explain" has more.')] if why["finding"] == "slow" else []


def cause_list(causes: list[CauseShare]) -> str:
    """As in "other_prefill 80% (request 12), queue 15%"."""
    return ", ".join(
        f"{each['cause']} {each['share']:.0%}" + ("" if each["request"] is None else f" (request {each['request']})")
        for each in causes
        if each["share"] >= _REMEDIED_SHARE
    )


def _title(figures: ExplainFigures) -> str:
    start, end = figures["from_s"], figures["to_s"]
    name = figures["run"] + (", predicted" if figures["predicted"] else "")
    if start is None and end is None:
        return name
    return f"{name}, from {moment(start or 0)} to {'the end' if end is None else moment(end)}"


def _headline(figures: ExplainFigures) -> Line:
    if figures["finding"] == "cannot_see_steps":
        return Line("unknown", figures["words"], "warn")
    is_calm = figures["finding"] == "calm"
    words = figures["words"] if is_calm or figures["story"] else f"The {how_much(figures)}."
    return Line(figures["finding"], words, "good" if is_calm else "bad")


def _causes(figures: ExplainFigures) -> Iterator[Line]:
    for cause in figures["causes"]:
        if cause["share"] >= _SHOWN_SHARE:
            yield Line(cause["cause"], f"{cause['share']:.0%} was spent {cause['words']}.")
        if cause["share"] >= _REMEDIED_SHARE and figures["finding"] == "slow":
            yield Line("", f"Remedy: {cause['remedy']}")


def _slowest(figures: ExplainFigures) -> Table:
    rows = [
        [
            str(row["id"]),
            row["session"],
            row["sent_s"],
            row["ttft_ms"],
            row["e2e_ms"],
            row["lost_ms"],
            cause_list(row["causes"]),
        ]
        for row in figures["slowest"][:_SHOWN_REQUESTS]
    ]
    return Table(["Request", "session", "sent, s", "TTFT, ms", "E2E, ms", "lost, ms", "causes"], rows)


def _replicas(figures: ExplainFigures) -> Table:
    rows = [
        [row["replica"], row["requests"], row["steps"], row["step_ms"], row["mean_batch"], row["max_batch"]]
        for row in figures["replicas"]
    ]
    caption = _REPLICA_SOURCES[figures["replicas_from"]] if len(rows) > 1 else ""
    return Table(["Replica", "requests", "steps", "median step, ms", "mean batch", "largest batch"], rows, caption)
