"""A task's whole prompt as cache keys, for the prefix router and for a twin. No text is rendered."""

from collections.abc import Container, Sequence
from itertools import accumulate
from zlib import crc32

from tracekit.content.prefix import CachedPrefix
from tracekit.content.render import TraceMessage
from tracekit.replayer.worker.schedule import Task

# Text is cut by characters, since a router needs only to tell which server knows more of it.
_PIECE_CHARS, _CHARS_PER_TOKEN = 1024, 4


def prefix_of(task: Task, warm: Container[int]) -> CachedPrefix:
    """It is kept on the task, so that each turn adds only its own messages.

    Each lap of --loop has a salt of its own, and so other keys, but for the `warm` blocks from before the trace.
    """
    unknown = []
    step: Task | None = task
    while step and step.prefix is None:
        unknown.append(step)
        step = None if step.row.base is None else task.family.tasks[step.row.base]
    base = step
    for step in reversed(unknown):
        keys: list[int] = []
        ends: list[int] = []
        message_ends: list[int] = []
        if base and base.prefix:
            message_ends = base.message_ends[: step.row.keep]
            blocks = message_ends[-1] if message_ends else 0
            keys += base.prefix.keys[:blocks]
            ends += base.prefix.ends[:blocks]
        for message in step.row.added:
            _append(keys, ends, message, step.row.lap, warm)
            message_ends.append(len(keys))
        step.prefix, step.message_ends, base = CachedPrefix(keys, ends), message_ends, step
    assert task.prefix
    return task.prefix


def reply_key(keys: Sequence[int], request: int, lap: int) -> int:
    """The key of that request's reply, after a prompt with these keys."""
    return hash((keys[-1] if keys else 0, request, lap))


def _append(keys: list[int], ends: list[int], message: TraceMessage, lap: int, warm: Container[int]) -> None:
    if message.json is not None:
        pieces = [message.json[at : at + _PIECE_CHARS] for at in range(0, len(message.json), _PIECE_CHARS)]
        for piece in pieces:
            keys.append(hash((keys[-1] if keys else lap, crc32(piece.encode()))))
        tokens = [-(-len(piece) // _CHARS_PER_TOKEN) for piece in pieces]
    else:
        blocks = [block for block in message.blocks or () if block.tokens]
        tokens = [block.tokens for block in blocks]
        if tokens and message.reply_to is not None:
            keys.append(reply_key(keys, message.reply_to, lap))
            tokens = [sum(tokens)]
        else:
            keys += [hash((block.id, lap)) if lap and block.id not in warm else block.id for block in blocks]
    if tokens:
        tokens[0] += ends[-1] if ends else 0
        ends += accumulate(tokens)
