"""What the checks of a run's replies found, and how often two runs' replies agree."""

from collections.abc import Iterator, Sequence
from typing import TypedDict

import polars as pl

from tracekit.analysis.render.view import Line, percent

_EXAMPLES = 3


class InvalidReplies(TypedDict):
    kind: str
    count: int
    example_ids: list[int]


class Agreement(TypedDict):
    requests: int
    share: float


class Agreements(TypedDict):
    """Each is None if no request has it on both sides."""

    finish: Agreement | None
    tool: Agreement | None


class ReplyFigures(TypedDict):
    checked: int
    invalid: list[InvalidReplies]
    agreement: Agreements  # with the recorded replies


def reply_figures(requests: pl.DataFrame) -> ReplyFigures:
    kinds = requests.drop_nulls("invalid_kind").group_by("invalid_kind")
    counts = kinds.agg(pl.len(), pl.col("id").sort().head(_EXAMPLES)).sort(
        "len", "invalid_kind", descending=[True, False]
    )
    return {
        "checked": requests["valid"].count(),
        "invalid": [{"kind": kind, "count": count, "example_ids": ids} for kind, count, ids in counts.iter_rows()],
        "agreement": {
            "finish": _agreement(requests["finish"] == requests["recorded_finish"]),
            "tool": _agreement(requests["tool"] == requests["recorded_tool"]),
        },
    }


def reply_lines(replies: ReplyFigures) -> Iterator[Line]:
    checked, invalid = replies["checked"], sum(kind["count"] for kind in replies["invalid"])
    if invalid:
        kinds = "; ".join(
            f"{kind['count']:,} {kind['kind']} (id {', '.join(map(str, kind['example_ids']))})"
            for kind in replies["invalid"]
        )
        words = f"{invalid:,} of {checked:,} checked are invalid ({percent(invalid / checked)}): {kinds}."
        yield Line("Replies", words, "bad")
    elif checked:
        yield Line("Replies", f"{checked:,} checked, and none is invalid.")
    yield from agreement_lines(replies["agreement"], "", "the recorded ones")


def agreements(baseline: Sequence[pl.DataFrame], other: Sequence[pl.DataFrame]) -> Agreements:
    """Each side has a frame for each of its runs, with the same requests in the same order."""

    def agreement(column: str) -> Agreement | None:
        same = pl.concat(
            [_said(ours, theirs, column) == _said(theirs, ours, column) for ours in baseline for theirs in other]
        )
        return _agreement(same, len(baseline) * len(other))

    return {"finish": agreement("finish"), "tool": agreement("tool")}


def _agreement(same: pl.Series, pairs_of_runs: int = 1) -> Agreement | None:
    known = same.count()
    return {"requests": -(-known // pairs_of_runs), "share": int(same.sum()) / known} if known else None


def _said(side: pl.DataFrame, opposite: pl.DataFrame, column: str) -> pl.Series:
    """A side that is a trace has no `api`. What its replies did is stored in the run that replayed it."""
    return side[column] if side["api"].count() else opposite[f"recorded_{column}"]


def agreement_lines(found: Agreements, label: str = "Replies", others: str = "A's") -> Iterator[Line]:
    named = (("finish reason", found["finish"]), ("tool", found["tool"]))
    parts = [f"the same {name} in {percent(each['share'])} of {each['requests']:,}" for name, each in named if each]
    if parts:
        yield Line(label, f"Beside {others}, they have {', and '.join(parts)}.")
