"""Rows for conversations whose file states the links and no times. The linker would read each history at every turn."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tracekit.common.jsonio import Json, dumps, storable
from tracekit.common.limits import MAX_TIME_NS
from tracekit.content.filler import seeded_words
from tracekit.content.messages import MESSAGE_TOKENS, estimated_tokens, shown
from tracekit.formats.ingest.source import Source
from tracekit.formats.ingest.timing import nominal_reply_ns
from tracekit.wire.apis import DEFAULT_API


class StandIn(dict[str, Any]):
    """A reply that the source lacks. Live history puts the server's own in its place."""

    def __init__(self, seed: str, tokens: int) -> None:
        super().__init__(role="assistant", content="".join(seeded_words(seed, tokens)).strip())
        self.tokens = tokens


@dataclass
class Transcript:
    """One conversation, turn by turn."""

    source: Source
    at: int
    ids: Iterator[int]
    columns: Json  # that all its rows have
    waits_for: dict[int, int] = field(default_factory=dict)  # the next turn's parents, and when each ends
    latest: int | None = None
    _reply: Sequence[Json] = ()
    _history_tokens: float = 0

    def fork(self) -> "Transcript":
        """Another conversation with the same past."""
        return replace(self, waits_for=dict(self.waits_for))

    def spawn(self) -> "Transcript":
        """A new conversation that starts once the latest reply has come."""
        return Transcript(self.source, self.at, self.ids, self.columns, dict(self.waits_for))

    def turn(self, asked: Sequence[Json], reply: Sequence[Json], think_ns: int, options: Json, tools: Any) -> Json:
        options_given, tools_json = self.source.options, dumps(tools).decode() if tools else None
        self._history_tokens += self._tokens(asked) + MESSAGE_TOKENS * (len(self._reply) + len(asked))
        output = max(math.ceil(self._tokens(reply)), 1) if reply else options_given.output_tokens
        arrival_ns = max(self.waits_for.values(), default=0) + think_ns
        if arrival_ns > MAX_TIME_NS:
            raise self.source.error("would last over 10 years. Lower --think-time.", self.at)
        row: Json = self.columns | {
            "id": next(self.ids),
            "arrival_ns": arrival_ns,
            "parents": list(self.waits_for),
            "think_ns": think_ns if self.waits_for else None,
            "model": storable(options["model"]) if options.get("model") else None,
            "input_tokens": math.ceil(self._history_tokens + options_given.count_tokens(tools_json or "")),
            "output_tokens": output,
            "tokens_source": "estimate",
            "base": self.latest,
            "added": [*(_stored(message, self.latest) for message in self._reply), *map(_stored, asked)],
            "tools": tools_json,
            "options": dumps(options).decode(),
            "reply": dumps(reply).decode() if reply else None,
        }
        self.latest, self._reply = row["id"], reply
        self.waits_for = {row["id"]: arrival_ns + nominal_reply_ns(output)}
        self._history_tokens += output
        return row

    def _tokens(self, messages: Sequence[Json]) -> float:
        count = self.source.options.count_tokens
        return sum(
            message.tokens
            if isinstance(message, StandIn)
            else estimated_tokens(shown(DEFAULT_API.read(message)), count)
            for message in messages
        )


def _stored(message: Json, reply_to: int | None = None) -> Json:
    return {"role": storable(message["role"]), "json": dumps(message).decode(), "reply_to": reply_to}
