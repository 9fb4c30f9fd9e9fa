"""Prompts without text for a log of conversations: each is the one before, that one's reply, and something new."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import polars as pl

from tracekit.common.jsonio import Json
from tracekit.link.assemble import frame_of
from tracekit.trace.ids import key_of

Blocks = Sequence[tuple[object, int]]
"""For each block, something that stands for its text, and its tokens."""


class _Held(NamedTuple):
    """A message of the latest prompt."""

    last_block: int
    tokens: int


class Thread:
    """One growing conversation."""

    def __init__(self) -> None:
        self._messages: list[_Held] = []
        self._latest: int | None = None
        self._kept = 0
        self._added: list[Json] = []

    @property
    def tokens(self) -> int:
        return sum(message.tokens for message in self._messages)

    def add(self, role: str, blocks: Blocks) -> None:
        """Blocks get one id wherever the same ones come before them. A reply is that of the latest request."""
        last, stored = self._messages[-1].last_block if self._messages else 0, []
        for name, tokens in blocks:
            last = key_of(f"{last} {name} {tokens}")
            stored.append({"id": last, "tokens": tokens})
        self._messages.append(_Held(last, sum(tokens for _, tokens in blocks)))
        self._added.append({"role": role, "blocks": stored, "reply_to": self._latest if role == "assistant" else None})

    def cut_to(self, wanted: int, *, below: int) -> None:
        """Keep the first messages whose tokens come closest to `wanted`, and are fewer than `below`."""
        sizes = [0, *accumulate(message.tokens for message in self._messages)]
        fitting = (count for count, size in enumerate(sizes) if size < below or not count)
        self._kept = min(fitting, key=lambda count: abs(sizes[count] - wanted))
        del self._messages[self._kept :]

    def send(self, request: int) -> Json:
        """The content columns of the request that holds all so far."""
        columns = {"base": self._latest if self._kept else None, "keep": self._kept or None, "added": self._added}
        self._latest, self._kept, self._added = request, len(self._messages), []
        return columns


def with_growing_prompts(rows: pl.DataFrame) -> pl.DataFrame:
    """Gives the rows of an agent's log, in arrival order, the sharing that their counts show."""
    threads: dict[str, Thread] = {}
    replies: dict[str, int] = {}  # the tokens of each thread's latest

    def content(request: int, session: str, model: str | None, prompt: int, output: int | None, cached: int) -> Json:
        thread, own = threads.setdefault(session, Thread()), f"{session} {request}"
        if prompt <= thread.tokens:  # the history was compacted or rewound, or lost its reasoning
            thread.cut_to(cached, below=prompt)
        elif reply := min(replies.get(session, 0), prompt - thread.tokens - 1):
            thread.add("assistant", [(own, reply)])
        if not thread.tokens and 0 < cached < prompt:
            # What was cached before the conversation began is the system prompt and tools that others have too.
            thread.add("system", [(model, cached)])
        thread.add("user", [(own, prompt - thread.tokens)])
        replies[session] = output or 0
        return thread.send(request)

    known = rows.select("id", "session", "model", "input_tokens", "output_tokens", pl.col("cached_tokens").fill_null(0))
    return rows.hstack(frame_of(content(*row) for row in known.iter_rows()).select("base", "keep", "added"))
