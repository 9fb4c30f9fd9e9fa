"""Texts as words, so that a passage is found again inside quotation marks, markup or JSON."""

import re
from collections.abc import Iterator, Set
from contextlib import suppress
from typing import NamedTuple

import msgspec

from tracekit.common.jsonio import loads
from tracekit.content.messages import Part, strings_in, utf8, visible_text

OPENING_WORDS = 5
_MARK_WORDS = 3

_SEARCHED_CHARS = 200_000
_MOST_REPEATS = 256  # of a mark in a prompt; a table of zeros would have a passage tried at each of its words
_WORD = re.compile(r"[^\W\u2e80-\ud7ff]+|\w")  # scripts without spaces count by the character
_SIGNS_TO_SPACES = bytes(code if code > 127 or _WORD.match(chr(code)) else ord(" ") for code in range(256))

Words = tuple[str, ...]


class Passage(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """Enough of some words to know them again, and none of their text."""

    opening: int  # a hash of the first few
    length: int
    digest: int


def as_words(text: str) -> Words:
    if "\\" in text:  # ten times as fast as looking for both characters
        text = text.replace("\\n", " ")
    # Bytes are cut five times as fast as the pattern cuts text, so it gets only what they cannot settle.
    words = utf8(text).translate(_SIGNS_TO_SPACES).decode(errors="surrogatepass").split()
    if text.isascii():
        return tuple(words)
    return tuple([each for word in words for each in ((word,) if word.isascii() else _WORD.findall(word))])


def passage_of(words: Words) -> Passage:
    return Passage(hash(words[:OPENING_WORDS]), len(words), hash(words))


class ReplyWords(NamedTuple):
    text: Words
    arguments: list[Words]  # each string in its tool calls, or in its text if that is JSON


def reply_words(reply: list[Part]) -> ReplyWords:
    text = visible_text("assistant", reply)
    arguments = [string for part in reply if part.arguments for string in strings_in(part.arguments)]
    if text.lstrip().startswith(("{", "[")):  # a planner may answer with its tasks as JSON
        with suppress(ValueError):
            arguments += strings_in(loads(text))
    return ReplyWords(as_words(text), list(map(as_words, arguments)))


def marks_of(words: Words) -> set[int]:
    """A hash of each three words in an opening. Any text that holds it, when cut into threes, has one of them."""
    return {hash(words[skip : skip + _MARK_WORDS]) for skip in range(_MARK_WORDS)}


class NewWords:
    """The words of a prompt's new messages."""

    def __init__(self, texts: list[str]) -> None:
        self._words = as_words(" ".join(texts)[-_SEARCHED_CHARS:])
        self._marks = list(map(hash, zip(*[iter(self._words)] * _MARK_WORDS, strict=False)))

    def places(self, marks: Set[int]) -> list[int]:
        """Where an opening with one of these marks may begin. It is a quick way to pass over nearly all places."""
        if marks.isdisjoint(self._marks):
            return []
        numbers: dict[int, list[int]] = {}
        for number, mark in enumerate(self._marks):
            if mark in marks:
                numbers.setdefault(mark, []).append(number)
        starts = sorted(number * _MARK_WORDS for each in numbers.values() for number in each[:_MOST_REPEATS])
        return [place for start in starts for place in range(max(start - _MARK_WORDS + 1, 0), start + 1)]

    def opening_at(self, place: int) -> int:
        return hash(self._words[place : place + OPENING_WORDS])

    def openings(self, length: int) -> Iterator[int]:
        """For each place, the opening that a passage of so many words would have there."""
        shifted = [self._words[skip:] for skip in range(min(length, OPENING_WORDS))]
        return map(hash, zip(*shifted, strict=False))

    def hold_at(self, place: int, passage: Passage) -> bool:
        return hash(self._words[place : place + passage.length]) == passage.digest

    def hold(self, passage: Passage) -> bool:
        openings = enumerate(self.openings(passage.length))
        return any(self.hold_at(place, passage) for place, opening in openings if opening == passage.opening)
