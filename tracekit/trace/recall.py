"""The linker's memory: recent requests under the keys by which a later one may come asking for them."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from tracekit.trace.messages import Gist

_MOST_CANDIDATES = 256


class Sent(NamedTuple):
    """One message of a prompt."""

    role: str
    exact: int  # a hash of its JSON
    gist: Gist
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

    id: int
    api: str
    start_ns: int
    end_ns: int | None
    status: str | None
    hint: str | None
    caller: str | None
    messages: list[Sent]
    reply: Gist
    session: str = ""
    parents: dict[int, int | None] = field(default_factory=dict)  # when each ended
    continues: int | None = None
    is_trimmed: bool = False  # so that another with the same prompt need not have the same past
    opener: tuple[int, int] | None = None  # the id and start of its conversation's first request, if that has no parent
    correction: float = 0.0  # the tokens counted by the server, less those estimated
    items: tuple[Sent, ...] = ()  # the reply, where a later prompt is put together from it or cut at it
    quotes: tuple[Quote, ...] = ()
    agents: "dict[int, Seen] | None" = None  # the latest request of each sub-agent that its tool calls began
    among: "dict[int, Seen] | None" = None  # those `agents`, if this is a sub-agent's request
    keys: tuple[int, ...] = ()
    size: int = 0  # roughly, in bytes

    @property
    def done_ns(self) -> int:
        return self.start_ns if self.end_ns is None else self.end_ns

    @property
    def prompt_chars(self) -> int:
        return sum(sent.chars for sent in self.messages) if self.api in ("completions", "generate") else 0


def key(*parts: Hashable) -> int:
    return hash(parts)


class Shelf:
    """Requests by key. The oldest go when the shelf is full, or after a time."""

    def __init__(self, most_bytes: int, horizon_ns: int, on_forget: Callable[[int], object]) -> None:
        self._room, self._horizon_ns, self._on_forget = most_bytes, horizon_ns, on_forget
        self.by_id: OrderedDict[int, Seen] = OrderedDict()
        self.by_key: dict[int, Seen | dict[int, Seen]] = {}  # most keys have one request, and need no dict
        self.prompt_lengths: Counter[int] = Counter()

    def add(self, seen: Seen) -> None:
        self.by_id[seen.id] = seen
        self._room -= seen.size
        self.prompt_lengths[seen.prompt_chars] += 1
        for name in seen.keys:
            found = self.by_key.setdefault(name, seen)
            if isinstance(found, dict):
                found[seen.id] = seen
            elif found is not seen:
                self.by_key[name] = {found.id: found, seen.id: seen}

    def remove(self, seen: Seen) -> None:
        del self.by_id[seen.id]
        self._room += seen.size
        self.prompt_lengths[length := seen.prompt_chars] -= 1
        if not self.prompt_lengths[length]:
            del self.prompt_lengths[length]
        for name in seen.keys:
            found = self.by_key[name]
            if isinstance(found, dict) and len(found) > 1:
                del found[seen.id]
            else:
                del self.by_key[name]

    def expire(self, now_ns: int) -> None:
        while len(self.by_id) > 1:
            oldest = next(iter(self.by_id.values()))
            if self._room >= 0 and now_ns - oldest.done_ns <= self._horizon_ns:
                return
            self.remove(oldest)
            self._on_forget(oldest.id)

    def find(self, name: int) -> Iterable[Seen]:
        """The newest first."""
        found = self.by_key.get(name)
        if isinstance(found, dict):
            return islice(reversed(found.values()), _MOST_CANDIDATES)
        return (found,) if found else ()


class Recall:
    """A request waits until one continues it. It is then kept for a while, in case another branches from it."""

    def __init__(self, most_bytes: int, horizon_ns: int, on_forget: Callable[[int], object]) -> None:
        self.waiting = Shelf(most_bytes * 4 // 5, horizon_ns, on_forget)
        self.continued = Shelf(most_bytes // 5, horizon_ns, on_forget)
        self.shelves = (self.waiting, self.continued)

    def get(self, request: int | None) -> Seen | None:
        return None if request is None else self.waiting.by_id.get(request) or self.continued.by_id.get(request)

    def is_waiting(self, seen: Seen) -> bool:
        return seen.id in self.waiting.by_id

    def before(self, later: Seen, name: int) -> Iterator[Seen]:
        """The requests under a key that arrived earlier, and that no session's name keeps apart from this one."""
        for shelf in self.shelves:
            for seen in shelf.find(name):
                if seen.id < later.id and (seen.hint == later.hint or not (seen.hint and later.hint)):
                    yield seen

    def mark_continued(self, seen: Seen) -> None:
        if self.is_waiting(seen):
            self.waiting.remove(seen)
            self.continued.add(seen)

    def forget(self, request: int) -> None:
        for shelf in self.shelves:
            if seen := shelf.by_id.get(request):
                shelf.remove(seen)
                if seen.among:
                    seen.among.pop(request, None)
