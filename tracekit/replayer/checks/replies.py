"""Judges one reply against what its request asked for."""

from dataclasses import dataclass, field

from tracekit.common.jsonio import loads
from tracekit.replayer.checks.expected import Expected
from tracekit.replayer.checks.schemas import Question
from tracekit.replayer.checks.text import has_broken_characters, is_repetition
from tracekit.run.replies import InvalidKind
from tracekit.wire.reply import StreamedCall


@dataclass
class Judgement:
    """With no `fault`, the reply is valid if it `is_whole` and every question is answered with yes."""

    fault: InvalidKind | None = None
    is_whole: bool = True
    questions: list[tuple[Question, InvalidKind]] = field(default_factory=list)


def judge(text: str, calls: list[StreamedCall], expected: Expected, *, was_cut: bool) -> Judgement:
    """Where tracekit's own limit cut the reply, only what came before the cut can count against it."""
    if any(call.name not in expected.tools for call in calls[: -1 if was_cut else None]):
        return Judgement("unknown_tool")
    if is_repetition(text):
        return Judgement("repetition")
    if has_broken_characters(text[:-1] if was_cut else text):
        return Judgement("broken_characters")
    if was_cut:
        return Judgement(is_whole=False)

    judgement = Judgement()
    for call in calls:
        if call.is_free_text:
            continue
        arguments = "".join(call.arguments) or "{}"  # some servers send nothing for a tool without parameters
        if not _is_json(arguments):
            return Judgement("arguments_not_json")
        if schema := expected.tools[call.name]:
            judgement.questions.append(((schema, arguments), "arguments_off_schema"))
    if expected.output_schema and not calls:
        if not _is_json(text):
            return Judgement("output_not_json")
        judgement.questions.append(((expected.output_schema, text), "output_off_schema"))
    return judgement


def _is_json(text: str) -> bool:
    try:
        loads(text)
    except (ValueError, RecursionError):
        return False
    return True
