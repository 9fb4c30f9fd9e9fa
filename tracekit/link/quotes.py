"""Finds the replies that a prompt quotes: a task that a tool call hands to a sub-agent, or a sub-agent's answer.

Passages are compared as words, so that one is found again inside quotation marks, markup or JSON.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from operator import mul

import numpy as np
from numpy.typing import NDArray

from tracekit.common.jsonio import loads
from tracekit.common.units import SECOND
from tracekit.content.messages import Part, strings_in, utf8, visible_text, words_of
from tracekit.link.index import LinkedRequest, Quote, RequestIndex

# Shorter passages turn up by chance. A task is often terse, and has the call around it as further evidence.
_LEAST_REPLY_WORDS = 10
_LEAST_ARGUMENT_WORDS = 5
_LEAST_CHARS_PER_WORD = 5  # with its space; a row of small numbers is no evidence
_MOST_ARGUMENTS = 32
_QUOTED_WITHIN_NS = 600 * SECOND
_BACKGROUND_START_NS = 5 * SECOND  # after this, a stranger is likelier than a sub-agent that nobody waits for
_SEARCHED_CHARS = 200_000
_MINUTE_NS = 60 * SECOND
_SPACE = ord(" ")
_SIGNS_TO_SPACES = bytes(code if chr(code).isalnum() or chr(code) == "_" else _SPACE for code in range(256))

# A passage is looked up by its first 24 bytes. Read as three numbers and mixed, they give its slot in a table.
# numpy does that for all the words of a prompt at once, four times as fast as hashing each in Python.
_OPENING = struct.Struct("<3Q")
_MIXERS = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9)
_MIXER_ARRAY = np.array(_MIXERS, np.uint64)
_SLOT_BITS = 20


def as_words(text: str) -> bytes:
    """The words, with one space between them."""
    if text.isascii():  # the same as below, in a fifth of the time
        return b" ".join(text.encode().replace(b"\\n", b" ").translate(_SIGNS_TO_SPACES).split())
    return utf8(" ".join(words_of(text)))


class NewWords:
    """The words of a prompt's new messages. A place is where a word starts in `text`."""

    def __init__(self, texts: list[str]) -> None:
        self.text = b" %b " % as_words(" ".join(texts)[-_SEARCHED_CHARS:])

    def places(self, room: int) -> NDArray[np.intp]:
        """Those that have so many bytes after them."""
        before = np.frombuffer(self.text, np.uint8, max(len(self.text) - room, 0))
        return np.flatnonzero(before == _SPACE) + 1

    def hold_at(self, place: int, quote: Quote) -> bool:
        end = place + quote.size
        return self.text[end : end + 1] == b" " and hash(self.text[place:end]) == quote.digest

    def hold_answer(self, answer: Quote) -> bool:
        return any(self.hold_at(place, answer) for place in self.places(answer.size).tolist())


def answer_in(reply: list[Part]) -> Quote | None:
    """A reply's text, to be looked for in one known prompt, so that it can be of any length."""
    words = as_words(visible_text("assistant", reply))
    return _quote(words, is_argument=False) if words else None


def _quote(words: bytes, *, is_argument: bool) -> Quote:
    return Quote(hash(words[: _OPENING.size]), len(words), hash(words), is_argument)


def _passages(reply: list[Part]) -> Iterator[tuple[bytes, bool]]:
    """The reply's text and its calls' arguments, where they are long enough, and whether each is an argument."""
    text = visible_text("assistant", reply)
    arguments = [passage for part in reply if part.arguments for passage in strings_in(part.arguments)]
    if text.lstrip().startswith(("{", "[")):  # a planner may answer with its tasks as JSON
        with suppress(ValueError):
            arguments += strings_in(loads(text))
    for passage, is_argument in [(text, False), *((argument, True) for argument in arguments[:_MOST_ARGUMENTS])]:
        words, least = as_words(passage), _LEAST_ARGUMENT_WORDS if is_argument else _LEAST_REPLY_WORDS
        if words.count(b" ") + 1 >= least and len(words.decode(errors="replace")) >= _LEAST_CHARS_PER_WORD * least:
            yield words, is_argument


class QuoteFinder:
    """A request is filed in the index under each of its quotes' openings."""

    def __init__(self, index: RequestIndex) -> None:
        self._index = index
        # By an opening's slot, the last minute in which one was said. It spares a look-up for each word of a prompt.
        self._minute_said = np.full(1 << _SLOT_BITS, np.iinfo(np.int32).min, np.int32)

    def remember(self, request: LinkedRequest, reply: list[Part], asked: NewWords) -> None:
        """Gives the request its quotes. What only repeats the words `asked` proves nothing."""
        for words, is_argument in _passages(reply):
            if words not in asked.text:
                quote = _quote(words, is_argument=is_argument)
                request.quotes += (quote,)
                self._index.file(request, quote.opening)
                slot = sum(map(mul, _OPENING.unpack_from(words), _MIXERS)) % 2**64 >> (64 - _SLOT_BITS)
                self._minute_said[slot] = max(self._minute_said[slot], request.done_ns // _MINUTE_NS)

    def sources(self, request: LinkedRequest, new: NewWords, user_turns: set[int] | None) -> list[LinkedRequest]:
        """The requests whose output stands among the new words, where no other session said the same.

        Arguments count only for a conversation's first request, which gives the digests of its `user_turns`.
        """
        by_passage: dict[int, list[LinkedRequest]] = {}
        expected: set[int] = set()
        for place, opening in self._likely_openings(new, request.start_ns - _QUOTED_WITHIN_NS):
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

    def _likely_openings(self, new: NewWords, since_ns: int) -> list[tuple[int, int]]:
        """Each place and the hash of the opening there, less most of those that no reply has had since then."""
        text, size = new.text, _OPENING.size
        if len(text) <= size:
            return []
        places = new.places(size)
        at_each_byte = np.ndarray((len(text) - size + 1, len(_MIXERS)), "<u8", text, strides=(1, 8))
        slots = (at_each_byte[places] @ _MIXER_ARRAY) >> (64 - _SLOT_BITS)
        likely = places[self._minute_said[slots] >= since_ns // _MINUTE_NS]
        return [(place, hash(text[place : place + size])) for place in likely.tolist()]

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
