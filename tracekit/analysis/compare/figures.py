"""The object that `compare --json` prints. docs/compare.md says what each key means."""

from typing import Literal, TypedDict

from tracekit.analysis.compare.changes import Word
from tracekit.analysis.explain.changes import CauseChange
from tracekit.analysis.replies import Agreements

ComparisonWord = Literal["better", "worse", "mixed", "no real difference", "cannot tell"]


class ChangeFigures(TypedDict):
    baseline: float | None
    value: float | None
    change: float | None
    interval: tuple[float, float] | None
    word: Word
    doubtful: bool
    infinite: list[str]  # JSON prints infinity as null, so this tells it from unknown


class RemarkFigures(TypedDict):
    side: str
    kind: str
    words: str
    withholds: bool


class GroupChanges(TypedDict):
    label: str
    requests: int
    figures: dict[str, ChangeFigures]


class GateFigures(TypedDict):
    condition: str
    figure: str
    failed: bool
    known: bool


class SideComparison(TypedDict):
    side: str
    verdict: ComparisonWord
    words: str
    unit: Literal["run", "block"]
    floor: float
    figures: dict[str, ChangeFigures]
    causes: list[CauseChange] | None  # None where the engine's steps cannot be seen, or nothing changed to explain
    agreement: Agreements
    remarks: list[RemarkFigures]
    groups: list[GroupChanges]
    gates: list[GateFigures]


class SideFigures(TypedDict):
    label: str
    path: str
    runs: int
    simulated: bool
    predicted: bool


class CompareFigures(TypedDict):
    sides: list[SideFigures]
    paired_requests: int
    confidence: float
    setup_differences: dict[str, list[str | None]]
    by: str | None
    comparisons: list[SideComparison]
