"""Places embeddings and rerank calls in the sessions that they serve. They have no history, so their query is the clue.

    embed(q1) ► rerank(q1) ► chat 1 ► embed(q2) ► rerank(q2) ► chat 2      q1 is in chat 1's prompt, and q2 in chat 2's.
                               └──────────────────────────────────┘        Only chat 2 shows that q2 came after chat 1.

    chat 1 ► embed(q) ► chat 2       An agent wrote q, in a tool call, JSON or its reply. Its next turn waits for q.

Only the last minute matters, so all of this is kept in memory, and as hashes.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from tracekit.common.units import SECOND
from tracekit.content.messages import utf8
from tracekit.link.index import LinkedRequest
from tracekit.link.parents import Adoption
from tracekit.link.prompt import WholePrompt
from tracekit.link.words import OPENING_WORDS, NewWords, Passage, ReplyWords, Words, as_words, passage_of

_USED_WITHIN_NS = 60 * SECOND
_USED_AGAIN_WITHIN_NS = 10 * SECOND  # as by one call for each passage; later, it is more likely another user's question
_MOST_QUERIES = 8  # a larger batch is documents being indexed, and nothing waits for those
_LONGEST_QUERY_CHARS = 4000
_LEAST_BYTES = 8  # a shorter query turns up in any prompt by chance
_MOST_CANDIDATES = 256  # under one key


@dataclass(slots=True, eq=False)
class _Retrieval:
    request: LinkedRequest
    queries: list[Passage]
    first: LinkedRequest  # of its chain, such as the embedding before a rerank
    after: int | None  # the generating request that the chain waited for
    is_one_text: bool  # a prompt that quotes one of several has most likely retrieved it, as a passage
    is_used: bool = False
    is_replaced: bool = False  # by a later call of its chain, which others now wait for instead


class Retrievals:
    def __init__(self) -> None:
        self._recent: deque[_Retrieval] = deque()
        self._by_id: dict[int, _Retrieval] = {}
        self._by_opening: dict[int, dict[int, list[_Retrieval]]] = defaultdict(dict)  # by its words, then its hash
        self._by_after: dict[int, list[_Retrieval]] = {}
        self._written: dict[int, LinkedRequest] = {}  # by the digest of a short text that it generated, oldest first

    def place(
        self, request: LinkedRequest, texts: Iterable[str], size: int, named: list[LinkedRequest]
    ) -> list[LinkedRequest]:
        """Returns a batch's parents. Its `size` texts may be queries. `named` ended last in its named session."""
        self._forget_before(request.start_ns - _USED_WITHIN_NS)
        queries = [query for text in texts for query in _queries_in(text)] if size <= _MOST_QUERIES else []
        earlier = self._same_query(request, queries)
        writers = (self._written.get(query.digest) for query in queries)
        writer = next((each for each in writers if each and _may_wait_for(request, each)), None)
        parent = earlier.request if earlier else writer or next(iter(named), None)
        if earlier := self._by_id.get(parent.id) if parent else None:
            earlier.is_replaced = True
            retrieval = _Retrieval(request, queries or earlier.queries, earlier.first, earlier.after, size == 1)
        else:
            retrieval = _Retrieval(request, queries, request, parent.id if parent else None, size == 1)
        self._remember(retrieval)
        return [parent] if parent else []

    def used_by(
        self, request: LinkedRequest, previous: LinkedRequest | None, new: NewWords
    ) -> tuple[list[LinkedRequest], list[Adoption]]:
        """The batches that a generating request waited for, and those that turn out to have followed `previous`."""
        if not self._recent:
            return [], []
        self._forget_before(request.start_ns - _USED_WITHIN_NS)
        following = self._by_after.get(previous.id, []) if previous else []
        used = [each for each in following if not each.is_replaced and _may_wait_for(request, each.request)]
        known = {query.digest for each in used for query in each.queries}
        for digest, candidates in self._quoted(new).items():
            if digest not in known and (best := _likeliest(request, previous, candidates)) and best not in used:
                used.append(best)
                known.update(query.digest for query in best.queries)
        adoptions = [
            Adoption(id=each.first.id, parent=previous.id, think_ns=each.first.start_ns - previous.done_ns)
            for each in used
            if previous and each.after is None and not each.is_used and previous.id < each.first.id
        ]
        for each in used:
            each.is_used = True
        return [each.request for each in used], adoptions

    def forget(self, attempt: LinkedRequest) -> None:
        """A retry takes its place."""
        if retrieval := self._by_id.get(attempt.id):
            retrieval.is_replaced = True

    def remember_reply(self, request: LinkedRequest, reply: ReplyWords) -> None:
        """A reply's short texts may be the query of the next call."""
        for words in (reply.text, *reply.arguments):
            if _may_be_query(words):
                self._written.pop(digest := hash(words), None)
                self._written[digest] = request
        while (oldest := next(iter(self._written), None)) is not None:
            if self._written[oldest].done_ns >= request.start_ns - _USED_WITHIN_NS:
                break
            del self._written[oldest]

    def _same_query(self, request: LinkedRequest, queries: list[Passage]) -> _Retrieval | None:
        """A rerank follows the embedding of its query. Two calls of one API are two users' instead."""
        candidates = [
            each
            for query in queries
            for each in self._by_opening[_opening_words(query)].get(query.opening, ())
            if query in each.queries and each.request.api != request.api and not each.is_used
        ]
        return _likeliest(request, None, candidates)

    def _quoted(self, new: NewWords) -> dict[int, list[_Retrieval]]:
        """The recent batches whose query stands among the new words, by that query's digest."""
        found: dict[int, list[_Retrieval]] = defaultdict(list)
        for length, filed in self._by_opening.items():
            for place, opening in enumerate(new.openings(length) if filed else ()):
                for each in filed.get(opening, ()):
                    for query in each.queries if each.is_one_text else ():
                        if new.hold_at(place, query):
                            found[query.digest].append(each)
        return found

    def _remember(self, retrieval: _Retrieval) -> None:
        self._recent.append(retrieval)
        self._by_id[retrieval.request.id] = retrieval
        for lists, name in self._places(retrieval):
            filed = lists.setdefault(name, [])
            filed.append(retrieval)
            del filed[:-_MOST_CANDIDATES]

    def _forget_before(self, at_ns: int) -> None:
        while self._recent and self._recent[0].request.done_ns < at_ns:
            retrieval = self._recent.popleft()
            del self._by_id[retrieval.request.id]
            for lists, name in self._places(retrieval):
                if retrieval in lists.get(name, ()):
                    lists[name].remove(retrieval)
                    if not lists[name]:
                        del lists[name]

    def _places(self, retrieval: _Retrieval) -> list[tuple[dict[int, list[_Retrieval]], int]]:
        openings = {(_opening_words(query), query.opening) for query in retrieval.queries}
        places = [(self._by_opening[length], opening) for length, opening in openings]
        return places if retrieval.after is None else [*places, (self._by_after, retrieval.after)]


def batch_tokens(prompt: WholePrompt) -> float:
    """An estimate, for a server that gives no count. A list is token ids, which are counted."""
    api, lengths = prompt.api, [message.fingerprint.tokens for message in prompt.messages]
    if api.has_query:
        return sum(lengths) + sum(lengths[:1]) * max(len(lengths) - 2, 0)
    texts = map(prompt.texts, prompt.hashes)
    return sum(
        text.count(b",") + 1 if text[:1] == b"[" else length for text, length in zip(texts, lengths, strict=True)
    )


def _likeliest(
    request: LinkedRequest, previous: LinkedRequest | None, candidates: list[_Retrieval]
) -> _Retrieval | None:
    """Where several users asked the same, each call takes one that no other has, in the order in which they ended."""
    possible = [
        each
        for each in candidates
        if not each.is_replaced
        and _may_wait_for(request, each.request)
        and (previous is None or each.first.start_ns >= previous.done_ns)
        and (not each.is_used or request.start_ns - each.request.done_ns <= _USED_AGAIN_WITHIN_NS)
    ]

    def rank(each: _Retrieval) -> tuple[bool, bool, int]:
        is_stale = request.start_ns - each.request.done_ns > _USED_AGAIN_WITHIN_NS
        return each.is_used, is_stale, -each.request.done_ns if each.is_used or is_stale else each.request.done_ns

    return min(possible, key=rank, default=None)


def _may_wait_for(request: LinkedRequest, earlier: LinkedRequest) -> bool:
    is_stranger = request.named_session and earlier.named_session not in (0, request.named_session)
    return earlier.id < request.id and 0 <= request.start_ns - earlier.done_ns <= _USED_WITHIN_NS and not is_stranger


def _queries_in(text: str) -> list[Passage]:
    """The text, and what follows its last colon, since many models want an instruction such as `query: ` first."""
    texts = [each for each in dict.fromkeys([text, text.rpartition(":")[2]]) if len(each) <= _LONGEST_QUERY_CHARS]
    return [passage_of(words) for words in map(as_words, texts) if _may_be_query(words)]


def _may_be_query(words: Words) -> bool:
    text = " ".join(words)
    return len(words) > 1 and len(text) <= _LONGEST_QUERY_CHARS and len(utf8(text)) >= _LEAST_BYTES


def _opening_words(query: Passage) -> int:
    return min(query.length, OPENING_WORDS)
