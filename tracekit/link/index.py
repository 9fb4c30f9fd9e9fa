"""The linker's memory: requests under the keys by which a later one may come asking for them."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tracekit.common.scratch import Scratch, ScratchTable
from tracekit.common.units import SECOND
from tracekit.content.messages import Fingerprint

_MOST_CANDIDATES = 256
_MOST_FILED = 20_000  # under one key, such as that of a prompt that everyone sends
_QUOTE_SLOTS = 1 << 20
_MINUTE = 60 * SECOND


class Sent(NamedTuple):
    """One message of a prompt."""

    role: str
    exact: int  # a hash of its JSON
    fingerprint: Fingerprint
    reply_to: int | None = None
    json: bytes | None = None  # kept only where the server holds the conversation
    chars: int = 0  # of a piece of a prompt that is one string


class Quote(NamedTuple):
    """A passage of a reply that may turn up inside another prompt."""

    opening: int  # a hash of its first words
    words: int
    digest: int
    is_argument: bool


@dataclass(slots=True, eq=False)
class Seen:
    """A request that later ones may continue."""

    messages: list[Sent]
    id: int
    api: str
    start_ns: int
    end_ns: int | None
    status: str | None
    hint: str | None
    caller: str | None
    reply: Fingerprint
    session: str = ""
    parents: dict[int, int | None] = field(default_factory=dict)  # when each ended
    continues: int | None = None
    is_trimmed: bool = False  # so that another with the same prompt need not have the same past
    opener: tuple[int, int] | None = None  # the id and start of its conversation's first request, if that has no parent
    correction: float = 0.0  # the tokens counted by the server, less those estimated
    items: tuple[Sent, ...] = ()  # the reply, where a later prompt is put together from it or cut at it
    quotes: tuple[Quote, ...] = ()
    lead: int | None = None  # the request whose tool calls began this sub-agent
    base: int | None = None  # the request whose first `keep` messages it shares
    keep: int = 0
    is_waiting: bool = True
    is_forgotten: bool = False

    @property
    def done_ns(self) -> int:
        return self.start_ns if self.end_ns is None else self.end_ns

    @property
    def size(self) -> int:
        """Roughly, in bytes."""
        own = sum(300 + len(sent.json or b"") for sent in (*self.messages[self.keep :], *self.items))
        return 900 + 200 * len(self.quotes) + 8 * len(self.messages) + own


def key(*parts: Hashable) -> int:
    return hash(parts)


class RequestIndex:
    """A request waits until one continues it. It can still be found then, in case another branches from it."""

    def __init__(self, scratch: Scratch) -> None:
        self._requests = ScratchTable[Seen](scratch, attrgetter("size"), _split, _joined)
        self._ids = ScratchTable[list[int]](scratch, lambda ids: 200 + 8 * len(ids))  # by key, in order of filing
        # By a quote's opening, the last minute in which one was said. It spares a look-up for each word of a prompt.
        self._quoted_minute = np.full(_QUOTE_SLOTS, -(1 << 31), np.int32)

    def add(self, seen: Seen, keys: Iterable[int]) -> None:
        self._requests.put(seen.id, seen)
        for name in keys:
            self.file(seen, name)
        for slot in (quote.opening % _QUOTE_SLOTS for quote in seen.quotes):
            self._quoted_minute[slot] = max(self._quoted_minute[slot], seen.done_ns // _MINUTE)

    def file(self, seen: Seen, name: int) -> None:
        ids = self._ids.get(name) or []
        ids.append(seen.id)
        if len(ids) > _MOST_FILED:
            del ids[0]
        self._ids.put(name, ids)

    def unfile(self, seen: Seen, name: int) -> None:
        if seen.id in (ids := self._ids.get(name) or []):
            ids.remove(seen.id)
            self._ids.put(name, ids)

    def get(self, request: int | None) -> Seen | None:
        seen = self._requests.get(request)
        return None if seen is None or seen.is_forgotten else seen

    def all_under(self, name: int) -> list[Seen]:
        return [seen for seen in map(self.get, self._ids.get(name) or ()) if seen]

    def before(self, later: Seen, name: int) -> list[Seen]:
        """The requests under a key that arrived earlier, and that no session's name keeps apart from this one.

        The waiting ones come first, and of each kind the newest.
        """
        if not (ids := self._ids.get(name)):
            return []
        waiting: list[Seen] = []
        continued: list[Seen] = []
        for at in reversed(range(len(ids))):
            seen = self.get(ids[at])
            if seen and (seen.is_waiting or len(continued) < _MOST_CANDIDATES):
                (waiting if seen.is_waiting else continued).append(seen)
                if len(waiting) == _MOST_CANDIDATES:
                    break
            else:
                del ids[at]
                self._ids.put(name, ids)
        return [
            seen
            for seen in waiting + continued
            if seen.id < later.id and (seen.hint == later.hint or not (seen.hint and later.hint))
        ]

    def may_be_quoted(self, openings: Iterable[int], since_ns: int) -> list[tuple[int, int]]:
        """The openings, with their places, less most of those that no reply has had since then."""
        hashes = np.fromiter(openings, np.int64)
        (places,) = (self._quoted_minute[hashes % _QUOTE_SLOTS] >= since_ns // _MINUTE).nonzero()
        return list(zip(places.tolist(), hashes[places].tolist(), strict=True))

    def mark_continued(self, seen: Seen) -> None:
        seen.is_waiting = False
        self._requests.put(seen.id, seen)

    def forget(self, request: int) -> None:
        if seen := self.get(request):
            seen.is_forgotten = True
            self._requests.put(request, seen)


_values_of = attrgetter(*(each.name for each in fields(Seen) if each.name != "messages"))


def _split(seen: Seen) -> tuple[int | None, object]:
    return seen.base, (seen.messages[seen.keep :], *_values_of(seen))


def _joined(base: Seen | None, values: tuple[Any, ...]) -> Seen:
    seen = Seen(*values)
    seen.messages[:0] = base.messages[: seen.keep] if base else ()
    return seen
