"""Finds the replies that a prompt quotes: a task that a tool call hands to a sub-agent, or a sub-agent's answer."""

from tracekit.common.units import SECOND
from tracekit.link.index import LinkedRequest, Quote, RequestIndex
from tracekit.link.words import OPENING_WORDS, NewWords, ReplyWords, Words, marks_of, passage_of

# Shorter passages turn up by chance. A task is often terse, and has the call around it as further evidence.
_LEAST_REPLY_WORDS = 10
_LEAST_ARGUMENT_WORDS = OPENING_WORDS
_LEAST_CHARS_PER_WORD = 5  # with its space; a row of small numbers is no evidence
_MOST_ARGUMENTS = 32
_QUOTED_WITHIN_NS = 600 * SECOND
_BACKGROUND_START_NS = 5 * SECOND  # after this, a stranger is likelier than a sub-agent that nobody waits for
_FEWEST_MARKS, _MOST_MARKS = 1000, 500_000  # between these, they are swept whenever their number has doubled


class QuoteFinder:
    """A request is filed in the index under each of its quotes' openings."""

    def __init__(self, index: RequestIndex) -> None:
        self._index = index
        # When each recent opening and its marks were last said. It spares the index a look-up for each word.
        self._said_ns: dict[int, int] = {}
        self._sweep_at = _FEWEST_MARKS

    def remember(self, request: LinkedRequest, reply: ReplyWords, asked: NewWords) -> None:
        """Gives the request its quotes. What only repeats the words `asked` proves nothing."""
        self._remember(request, reply.text, asked, is_argument=False)
        for words in reply.arguments[:_MOST_ARGUMENTS]:
            self._remember(request, words, asked, is_argument=True)
        if len(self._said_ns) > self._sweep_at:
            self._sweep(request.start_ns)

    def sources(self, request: LinkedRequest, new: NewWords, user_turns: set[int] | None) -> list[LinkedRequest]:
        """The requests whose output stands among the new words, where no other session said the same.

        Arguments count only for a conversation's first request, which gives the digests of its `user_turns`.
        """
        if not (places := new.places(self._said_ns.keys())):
            return []
        by_passage: dict[int, list[LinkedRequest]] = {}
        expected: set[int] = set()
        for place in places:
            opening = new.opening_at(place)
            for other in self._index.before(request, opening) if opening in self._said_ns else ():
                for quote in other.quotes:
                    if quote.passage.opening != opening or not _is_in_time(quote, other, request):
                        continue
                    if new.hold_at(place, quote.passage) and (
                        not quote.is_argument or self._is_task(user_turns, other)
                    ):
                        by_passage.setdefault(quote.passage.digest, []).append(other)
                        if other.is_waiting or (quote.is_argument and _may_run_beside(other, request)):
                            expected.add(other.id)
        sure = {found[0].id: found[0] for found in by_passage.values() if len({each.session for each in found}) == 1}
        implied = {parent for other in sure.values() for parent in other.parents}
        return [other for other in sure.values() if other.id in expected and other.id not in implied]

    def _remember(self, request: LinkedRequest, words: Words, asked: NewWords, *, is_argument: bool) -> None:
        least = _LEAST_ARGUMENT_WORDS if is_argument else _LEAST_REPLY_WORDS
        if len(words) < least or len(" ".join(words)) < _LEAST_CHARS_PER_WORD * least:
            return
        passage, marks = passage_of(words), marks_of(words)
        if not any(asked.hold_at(place, passage) for place in asked.places(marks)):
            request.quotes += (Quote(passage, is_argument),)
            self._index.file(request, passage.opening)
            for mark in (*marks, passage.opening):
                self._said_ns[mark] = max(self._said_ns.pop(mark, 0), request.done_ns)

    def _sweep(self, now_ns: int) -> None:
        # A recording is linked in order of end, so a later request may have begun well before this one.
        since_ns = now_ns - 6 * _QUOTED_WITHIN_NS
        newest = list(self._said_ns.items())[-_MOST_MARKS // 2 :]
        self._said_ns = {mark: at_ns for mark, at_ns in newest if at_ns >= since_ns}
        self._sweep_at = max(2 * len(self._said_ns), _FEWEST_MARKS)

    def _is_task(self, user_turns: set[int] | None, caller: LinkedRequest) -> bool:
        """A stranger who asks just what the caller's user asked is no sub-agent."""
        return user_turns is not None and not user_turns <= set(self._index.prompt_of(caller).turns)


def _may_run_beside(lead: LinkedRequest, request: LinkedRequest) -> bool:
    """A lead that starts a sub-agent in the background goes on without waiting for it."""
    is_named_alike = bool(request.named_session) and request.named_session == lead.named_session
    return is_named_alike or request.start_ns - lead.done_ns <= _BACKGROUND_START_NS


def _is_in_time(quote: Quote, source: LinkedRequest, request: LinkedRequest) -> bool:
    """An agent may start a tool as soon as its call is whole, while the rest of the reply is still coming."""
    earliest_ns = source.output_ns if quote.is_argument else source.done_ns
    return earliest_ns <= request.start_ns <= source.done_ns + _QUOTED_WITHIN_NS
