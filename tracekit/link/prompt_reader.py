"""Reads a request's prompt and reply into the messages that the linker compares and stores."""

from collections.abc import Sequence
from typing import Any

from tracekit.common.jsonio import dumps, loads
from tracekit.common.scratch import Scratch, ScratchTable
from tracekit.content.messages import MESSAGE_TOKENS, CountTokens, Fingerprint, fingerprint_of, parts_of, words_of
from tracekit.link.index import RequestIndex, Seen, Sent, key
from tracekit.wire.apis.base import Api

_FINGERPRINTS_KEPT = 20_000
_SEARCHED_CHARS = 200_000
_ENDING_CHARS = 256  # so that an overhang fits a byte


class PromptReader:
    def __init__(self, index: RequestIndex, scratch: Scratch, count: CountTokens) -> None:
        self._index, self._count = index, count
        # By the text up to a round length: how much longer than that the earlier prompts were.
        self._overhangs = ScratchTable[bytes](scratch, lambda overhangs: 150 + len(overhangs))
        self._fingerprints: dict[int, Fingerprint] = {}  # every turn sends the same history again

    def sent(self, role: str, message: Any, chars: int = 0) -> Sent:
        data = dumps(message)
        exact = hash(data)
        if (fingerprint := self._fingerprints.get(name := key(role, exact))) is None:
            if len(self._fingerprints) > _FINGERPRINTS_KEPT:
                self._fingerprints.clear()
            fingerprint = self._fingerprints[name] = fingerprint_of(role, message, self._count)
        return Sent(role, exact, fingerprint, None, data, chars)

    def piece(self, role: str, text: str) -> Sent:
        return self.sent(role, text, len(text))

    def cut(self, seen: Seen, prompt: str) -> list[Sent]:
        """A prompt of one string, as an earlier prompt's pieces, that one's reply and the rest."""
        for start in reversed(range(0, len(prompt), _ENDING_CHARS)):
            for overhang in reversed(self._overhangs.get(_ending_key(prompt, start)) or b""):
                length = start + overhang
                for earlier in self._index.before(seen, _ending_key(prompt, length)) if length < len(prompt) else ():
                    if pieces := self._cut_as(earlier, prompt, length):
                        return pieces
        return [self.piece("user", prompt)]

    def file(self, seen: Seen, prompt: str) -> None:
        """Lets `cut` find this prompt at the start of a later one."""
        overhang = len(prompt) % _ENDING_CHARS
        name = _ending_key(prompt, len(prompt) - overhang)
        self._overhangs.put(name, bytes(sorted({*(self._overhangs.get(name) or b""), overhang})))
        self._index.file(seen, _ending_key(prompt, len(prompt)))

    def _cut_as(self, earlier: Seen, prompt: str, length: int) -> list[Sent] | None:
        reply, rest = earlier.items[0], prompt[length:]
        stop = len(rest) - len(rest.lstrip()) + reply.chars
        echo = self.piece("assistant", rest[:stop])
        if not reply.chars or echo.fingerprint.digest != reply.fingerprint.digest:
            return None
        pieces, at = [], 0
        for sent in earlier.messages:
            pieces.append(self.piece(sent.role, prompt[at : (at := at + sent.chars)]))
            if pieces[-1].exact != sent.exact:
                return None
        return [*pieces, echo, *([self.piece("user", rest[stop:])] if rest[stop:] else ())]

    def estimate(self, api: Api, prompt: Sequence[Sent], tools: str | None, options: dict[str, Any]) -> float:
        tokens = sum(sent.fingerprint.tokens + (0 if sent.chars else MESSAGE_TOKENS) for sent in prompt)
        unsplit = options.get(api.messages_field) or options.get("input_ids")
        for item in unsplit if isinstance(unsplit, list) else ():  # token ids, or a batch of prompts
            tokens += self._count(item) if isinstance(item, str) else len(item) if isinstance(item, list) else 1
        return tokens + (self._count(tools) if tools else 0)


def _ending_key(prompt: str, length: int) -> int:
    return hash((length, prompt[max(length - _ENDING_CHARS, 0) : length]))


def expanded(previous: Seen, prompt: list[Sent]) -> list[Sent]:
    """What the server makes of `previous_response_id`. Instructions are not inherited."""
    own = int(bool(prompt) and prompt[0].role == "instructions")
    held = [sent for sent in previous.messages if sent.role != "instructions"]
    return [*prompt[:own], *held, *previous.items, *prompt[own:]]


def words_in(messages: Sequence[Sent]) -> list[str]:
    """The words of the last of these messages, as far as is worth searching."""
    texts, room = [], _SEARCHED_CHARS
    for sent in reversed(messages):
        if room > 0 and sent.json:
            texts.append(" ".join(part.text for part in parts_of(loads(sent.json)) if part.kind == "text")[-room:])
            room -= len(texts[-1])
    return words_of(" ".join(reversed(texts)))
