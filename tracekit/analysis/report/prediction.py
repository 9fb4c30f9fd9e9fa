"""What a report says of a run that a twin predicted."""

from collections.abc import Iterator
from typing import TypedDict

from tracekit.analysis.render.view import Line, number
from tracekit.run.schema import RunInfo


class Prediction(TypedDict):
    twin: str
    trusted: bool
    reasons: list[str]  # why not
    ranges: dict[str, list[float] | None]  # the low and high end of a 90% range, in ms


def prediction_of(info: RunInfo, *, is_whole_run: bool) -> Prediction | None:
    """The ranges are those of the whole run, so a slice of it has none."""
    if not (stored := info.prediction):
        return None
    ranges = {name: list(ends) if is_whole_run else None for name, ends in stored.ranges.items()}
    return {"twin": stored.twin, "trusted": stored.trusted, "reasons": stored.reasons, "ranges": ranges}


def prediction_lines(prediction: Prediction | None) -> Iterator[Line]:
    if prediction is None:
        return
    ranges = ", ".join(
        f"{name} {number(ends[0])} to {number(ends[1])} ms" for name, ends in prediction["ranges"].items() if ends
    )
    text = f"No request was sent: these figures come from {prediction['twin']}."
    yield Line("predicted", f"{text} 90% ranges: {ranges}." if ranges else text, "warn")
    for reason in prediction["reasons"]:
        yield Line("not trusted", reason, "bad")
