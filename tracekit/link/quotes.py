"""Finds the replies that a prompt quotes: a task that a tool call hands to a sub-agent, or a sub-agent's answer.

Passages are compared as words, so that one is found again inside quotation marks, markup or JSON.
"""

from contextlib import suppress

import numpy as np

from tracekit.common.jsonio import loads
from tracekit.common.units import SECOND
from tracekit.content.messages import Part, strings_in, visible_text, words_of
from tracekit.link.index import LinkedRequest, Quote, RequestIndex

# Shorter passages turn up by chance. A task is often terse, and has the call around it as further evidence.
_LEAST_REPLY_WORDS = 10
_LEAST_ARGUMENT_WORDS = 5
_LEAST_CHARS_PER_WORD = 5  # with its space; a row of small numbers is no evidence
_OPENING_WORDS = 4
_MOST_ARGUMENTS = 32
_QUOTED_WITHIN_NS = 600 * SECOND
_BACKGROUND_START_NS = 5 * SECOND  # after this, a stranger is likelier than a sub-agent that nobody waits for
_SEARCHED_CHARS = 200_000
_SLOTS = 1 << 20
_MINUTE_NS = 60 * SECOND
_ASCII_SIGNS = {code: " " for code in range(128) if not (chr(code).isalnum() or chr(code) == "_")}


def words_in(text: str) -> list[str]:
    if text.isascii():  # the same words as below, in a quarter of the time
        return text.replace("\\n", " ").translate(_ASCII_SIGNS).split()
    return words_of(text)


class NewWords:
    """The words of a prompt's new messages."""

    def __init__(self, texts: list[str]) -> None:
        self.words = words_in(" ".join(texts)[-_SEARCHED_CHARS:])
        self.text = " ".join(self.words)

    def hold_at(self, place: int, quote: Quote) -> bool:
        return hash(" ".join(self.words[place : place + quote.words])) == quote.digest

    def hold_answer(self, answer: Quote) -> bool:
        return any(hash(word) == answer.opening and self.hold_at(at, answer) for at, word in enumerate(self.words))


def answer_in(reply: list[Part]) -> Quote | None:
    """A reply's text, to be looked for in one known prompt, so that it can be of any length."""
    words = words_in(visible_text("assistant", reply))
    return Quote(hash(words[0]), len(words), hash(" ".join(words)), is_argument=False) if words else None


def quotes_in(reply: list[Part], asked: NewWords) -> tuple[Quote, ...]:
    """The reply's text and its calls' arguments. What only repeats the words `asked` proves nothing."""
    text = visible_text("assistant", reply)
    arguments = [passage for part in reply if part.arguments for passage in strings_in(part.arguments)]
    if text.lstrip().startswith(("{", "[")):  # a planner may answer with its tasks as JSON
        with suppress(ValueError):
            arguments += strings_in(loads(text))
    quotes = []
    for passage, is_argument in [(text, False), *((argument, True) for argument in arguments[:_MOST_ARGUMENTS])]:
        words = words_in(passage)
        least, joined = _LEAST_ARGUMENT_WORDS if is_argument else _LEAST_REPLY_WORDS, " ".join(words)
        if len(words) >= least and len(joined) >= _LEAST_CHARS_PER_WORD * least and joined not in asked.text:
            quotes.append(Quote(hash(tuple(words[:_OPENING_WORDS])), len(words), hash(joined), is_argument))
    return tuple(quotes)


class QuoteFinder:
    """A request is filed in the index under each of its quotes' openings."""

    def __init__(self, index: RequestIndex) -> None:
        self._index = index
        # By an opening, the last minute in which one like it was said. It spares a look-up for each word of a prompt.
        self._minute_said = np.full(_SLOTS, np.iinfo(np.int32).min, np.int32)

    def remember(self, request: LinkedRequest) -> None:
        for quote in request.quotes:
            slot = quote.opening % _SLOTS
            self._minute_said[slot] = max(self._minute_said[slot], request.done_ns // _MINUTE_NS)
            self._index.file(request, quote.opening)

    def sources(self, request: LinkedRequest, new: NewWords, user_turns: set[int] | None) -> list[LinkedRequest]:
        """The requests whose output stands among the new words, where no other session said the same.

        Arguments count only for a conversation's first request, which gives the digests of its `user_turns`.
        """
        by_passage: dict[int, list[LinkedRequest]] = {}
        expected: set[int] = set()
        for place, opening in self._likely_openings(new.words, request.start_ns - _QUOTED_WITHIN_NS):
            for other in self._index.before(request, opening):
                for quote in other.quotes:
                    if quote.opening != opening or not _is_in_time(quote, other, request):
                        continue
                    if new.hold_at(place, quote) and (not quote.is_argument or self._is_task(user_turns, other)):
                        by_passage.setdefault(quote.digest, []).append(other)
                        if other.is_waiting or (quote.is_argument and _may_run_beside(other, request)):
                            expected.add(other.id)
        sure = {found[0].id: found[0] for found in by_passage.values() if len({each.session for each in found}) == 1}
        implied = {parent for other in sure.values() for parent in other.parents}
        return [other for other in sure.values() if other.id in expected and other.id not in implied]

    def _likely_openings(self, words: list[str], since_ns: int) -> list[tuple[int, int]]:
        """Each place and the hash of the words there, less most of those that no reply has begun with since then."""
        if len(words) < _OPENING_WORDS:
            return []
        openings = np.fromiter(map(hash, zip(words, words[1:], words[2:], words[3:], strict=False)), np.int64)
        (places,) = (self._minute_said[openings & (_SLOTS - 1)] >= since_ns // _MINUTE_NS).nonzero()
        return list(zip(places.tolist(), openings[places].tolist(), strict=True))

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
