"""The linker's memory: requests, under the keys by which a later one may come asking for them.

It can go to the disk, so it holds hashes and numbers only, apart from the session's name.
"""

import sys
from array import array
from collections.abc import Hashable, Iterable

import msgspec

from tracekit.common.scratch import Scratch
from tracekit.link.fingerprint import Fingerprint
from tracekit.link.words import Passage

_MOST_CANDIDATES = 256  # under one key; more would slow every request that sends a common prompt
_MOST_FILED = 20_000  # under one key, such as that of a prompt that everyone sends
_ID_BYTES = 8


class Quote(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A passage of a reply that may turn up inside another prompt."""

    passage: Passage
    is_argument: bool  # of a tool call, so that a prompt with it is a sub-agent's


class LinkedRequest(msgspec.Struct, gc=False, array_like=True):
    """A request that later ones may continue. It is not changed once it is in the index."""

    id: int
    api: str
    start_ns: int
    output_ns: int  # when its reply began, or else its start
    end_ns: int | None
    status: str | None
    named_session: int  # these three are hashes of what the call said, or 0
    agent: int
    caller: int
    reply: Fingerprint
    has_reply: bool  # False if there was none, or a log does not have it
    session: str = ""
    parents: dict[int, int | None] = {}  # when each ended
    continues: int | None = None  # the turn before it
    conversation: int = 0  # the id of the first of those turns
    conversation_start_ns: int = 0
    lead: int = 0  # for a sub-agent, the key under which its lead looks for finished ones
    spawned_by: int | None = None  # the request that started it, where content shows that
    answer: Passage | None = None  # a sub-agent's, however short
    quotes: tuple[Quote, ...] = ()
    correction: float = 0.0  # the tokens counted by the server, less those estimated
    is_trimmed: bool = False  # so that another with the same prompt need not have the same past
    is_waiting: bool = True  # until a later turn continues it
    is_forgotten: bool = False

    @property
    def done_ns(self) -> int:
        return self.start_ns if self.end_ns is None else self.end_ns


class PastPrompt(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """Apart from its request, since few candidates get far enough to need it."""

    messages: list[int] = []  # hashes of their JSON
    turns: list[int] = []  # their digests
    replied_by: list[int | None] = []  # for each turn, the request whose reply it is
    reply_items: list[int] = []  # hashes of their JSON, where a later prompt is made of them
    pieces: list[tuple[str, int]] = []  # for a prompt of one string, each message's role and length
    reply_length: int = 0  # and the reply's, without the whitespace around it


_FORGOTTEN_PROMPT = PastPrompt()


def key(*parts: Hashable) -> int:
    return hash(parts)


class RequestIndex:
    """A request can still be found after it has been continued, in case another turn branches from it."""

    def __init__(self, scratch: Scratch) -> None:
        self._requests = scratch.table(LinkedRequest)
        self._prompts = scratch.table(PastPrompt)
        self._filed = scratch.table(bytes)  # by key, an array of ids in order of filing

    def add(self, request: LinkedRequest, prompt: PastPrompt, keys: Iterable[int]) -> None:
        self._prompts.put(request.id, prompt)
        self._requests.put(request.id, request)
        for name in keys:
            self.file(request, name)

    def file(self, request: LinkedRequest, name: int) -> None:
        ids = (self._filed.get(name) or b"") + request.id.to_bytes(_ID_BYTES, sys.byteorder)
        self._filed.put(name, ids[-_MOST_FILED * _ID_BYTES :])

    def unfile(self, request: LinkedRequest, name: int) -> None:
        if request.id in (ids := array("q", self._filed.get(name) or b"")):
            ids.remove(request.id)
            self._filed.put(name, ids.tobytes())

    def get(self, request_id: int | None) -> LinkedRequest | None:
        request = self._requests.get(request_id)
        return None if request is None or request.is_forgotten else request

    def prompt_of(self, request: LinkedRequest) -> PastPrompt:
        return self._prompts.get(request.id) or _FORGOTTEN_PROMPT

    def under(self, name: int) -> list[LinkedRequest]:
        """The requests under a key. The waiting ones come first, and of each kind the newest."""
        if not (filed := self._filed.get(name)):
            return []
        ids = array("q", filed)
        waiting: list[LinkedRequest] = []
        continued: list[LinkedRequest] = []
        for at in reversed(range(len(ids))):
            request = self.get(ids[at])
            if request and request.is_waiting:
                waiting.append(request)
                if len(waiting) == _MOST_CANDIDATES:
                    break
            elif request and len(continued) < _MOST_CANDIDATES:
                continued.append(request)
            else:
                del ids[at]
        if len(ids) * _ID_BYTES < len(filed):
            self._filed.put(name, ids.tobytes())
        return waiting + continued

    def before(self, later: LinkedRequest, name: int) -> list[LinkedRequest]:
        """Of those, the ones that arrived earlier, and that no session's name keeps apart from `later`."""
        session = later.named_session
        return [
            request
            for request in self.under(name)
            if request.id < later.id and (not session or request.named_session in (session, 0))
        ]

    def mark_continued(self, request: LinkedRequest) -> None:
        self._requests.put(request.id, msgspec.structs.replace(request, is_waiting=False))

    def forget(self, request_id: int) -> None:
        if request := self.get(request_id):
            self._requests.put(request_id, msgspec.structs.replace(request, is_forgotten=True))
