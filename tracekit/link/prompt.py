"""Reads a call's whole prompt as messages. Two kinds of prompt do not come that way, and are put together here.

A prompt of one string is cut where an earlier prompt and its reply end. A prompt whose history the server keeps, as
under `previous_response_id`, gets that history back.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tracekit.common.jsonio import dumps, loads, storable
from tracekit.common.scratch import Scratch
from tracekit.content.messages import MESSAGE_TOKENS, CountTokens, Part, shown
from tracekit.content.pieces import Pieces, message_pieces
from tracekit.link.fingerprint import Fingerprint, fingerprint_of
from tracekit.link.index import LinkedRequest, RequestIndex, key
from tracekit.link.match import may_continue_unseen_reply
from tracekit.link.split import SplitCall
from tracekit.wire.apis import APIS
from tracekit.wire.apis.base import Api
from tracekit.wire.credentials import json_without_credentials, without_credentials

Texts = Callable[[int], bytes]
"""Gives the JSON of a call's message or tools, by its hash."""

_TOOL_LISTS_KEPT = 64
_ENDING_CHARS = 256  # a string is known by this much of its end; what is left over a multiple of it fits a byte


class PromptMessage(msgspec.Struct, frozen=True, gc=False, array_like=True):
    exact: int  # a hash of its JSON
    role: str  # as the trace stores it
    fingerprint: Fingerprint
    has_credentials: bool


@dataclass(slots=True)
class WholePrompt:
    api: Api
    texts: Texts
    messages: list[PromptMessage] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)  # of their JSON
    previous: LinkedRequest | None = None  # the turn before it, where putting it together showed that
    previous_reply: range = range(0)  # the messages that are that turn's reply
    contents: dict[int, str | Pieces] = field(default_factory=dict)  # by hash, for messages that `texts` lacks
    text: str = ""  # of a prompt that is one string
    pieces: list[tuple[str, int]] = field(default_factory=list)  # each of its messages' role and length
    parts: dict[int, list[Part]] = field(default_factory=dict)  # by hash, of the messages that have been parsed

    def content(self, message: PromptMessage) -> str | Pieces:
        """What a trace stores of a message."""
        if (content := self.contents.get(message.exact)) is not None:
            return content
        json = self.texts(message.exact).decode()
        return json_without_credentials(json) if message.has_credentials else json

    def text_of(self, message: PromptMessage) -> str:
        if (parts := self.parts.get(message.exact)) is None:
            content = self.content(message)
            parts = shown(self.api.read(loads(content), message.role)) if isinstance(content, str) else []
        return " ".join([part.text for part in parts if part.kind == "text"])

    @property
    def estimated_tokens(self) -> float:
        template = MESSAGE_TOKENS * len(self.messages) if self.api.has_roles else 0
        return template + sum([message.fingerprint.tokens for message in self.messages])


class PromptReader:
    def __init__(
        self, index: RequestIndex, scratch: Scratch, count: CountTokens, credentials: set[str], *, keep_text: bool
    ) -> None:
        self._index, self._count, self._credentials, self._keep_text = index, count, credentials, keep_text
        # Every turn sends the same history again, and each message is parsed only the first time.
        self._messages = {name: scratch.table(PromptMessage) for name in APIS}
        self._stored = scratch.table(_StoredMessage)
        # By a string up to a round length: how much longer than that the earlier prompts were.
        self._overhangs = scratch.table(bytes)
        self._tools: dict[int, str] = {}

    def read(self, call: SplitCall, texts: Texts, request: LinkedRequest) -> WholePrompt:
        prompt = WholePrompt(APIS[call.api], texts)
        is_one_string = prompt.api.generates and not prompt.api.has_roles
        if is_one_string and isinstance(text := call.messages and loads(texts(call.messages[0])), str):
            prompt.text = text
            self._cut(prompt, request)
        else:
            known = self._messages[call.api].get
            prompt.messages = [known(exact) or self._parse(prompt, exact) for exact in call.messages]
            if previous := self._stored_turn(call, request):
                self._put_history_back(prompt, previous)
        prompt.hashes = [message.exact for message in prompt.messages]
        return prompt

    def tools(self, call: SplitCall, texts: Texts) -> str | None:
        if call.tools and call.tools not in self._tools:
            if len(self._tools) >= _TOOL_LISTS_KEPT:
                self._tools.clear()
            self._tools[call.tools] = json_without_credentials(texts(call.tools).decode(), self._credentials)
        return self._tools.get(call.tools)

    def remember_stored(self, prompt: WholePrompt, reply: list[Any]) -> list[int]:
        """Keeps what the server keeps, for a later turn that only names it. Returns the hashes of the reply's items."""
        items = [self._made(prompt, item, prompt.api.role(item)) for item in reply]
        for message in (*prompt.messages, *items):
            if not (stored := self._stored.get(message.exact)):
                content = prompt.content(message)
                if isinstance(content, str) and not self._keep_text:
                    content = message_pieces(prompt.api.name, message.role, content)
                self._stored.put(message.exact, stored := _StoredMessage(message, content))
            prompt.contents[message.exact] = stored.content
        return [item.exact for item in items]

    def remember_string(self, prompt: WholePrompt, request: LinkedRequest) -> None:
        """Lets this prompt be found at the start of a later one."""
        text = prompt.text
        overhang = len(text) % _ENDING_CHARS
        name = _ending_key(text, len(text) - overhang)
        self._overhangs.put(name, bytes(sorted({*(self._overhangs.get(name) or b""), overhang})))
        self._index.file(request, _ending_key(text, len(text)))

    def _parse(self, prompt: WholePrompt, exact: int) -> PromptMessage:
        sent = loads(prompt.texts(exact))
        message = self._message(prompt, exact, sent, prompt.api.role(sent))
        self._messages[prompt.api.name].put(exact, message)
        return message

    def _made(self, prompt: WholePrompt, value: Any, role: str) -> PromptMessage:
        """A message that is not among the call's own."""
        json = dumps(value)
        prompt.contents[hash(json)] = json.decode()
        return self._message(prompt, hash(json), value, role)

    def _message(self, prompt: WholePrompt, exact: int, sent: Any, role: str) -> PromptMessage:
        read = prompt.api.read(sent, role)
        parts = prompt.parts[exact] = shown(read)
        has_credentials = without_credentials(sent, self._credentials) is not sent
        if not (self._keep_text or prompt.api.is_resent(role)):
            role = read.role  # an app may put anything there
        return PromptMessage(exact, storable(role), fingerprint_of(read.role, parts, self._count), has_credentials)

    def _stored_turn(self, call: SplitCall, request: LinkedRequest) -> LinkedRequest | None:
        if call.previous_reply:
            found = self._index.before(request, key("stored reply", call.previous_reply))
        elif call.stored_conversation:
            found = self._index.before(request, key("stored conversation", call.stored_conversation))
        else:
            return None
        return found[0] if found else None

    def _put_history_back(self, prompt: WholePrompt, previous: LinkedRequest) -> None:
        past, is_resent = self._index.prompt_of(previous), prompt.api.is_resent
        prompt.previous = previous
        stored = [each for each in map(self._stored.get, (*past.messages, *past.reply_items)) if each]
        if len(stored) < len(past.messages) + len(past.reply_items):  # some of it has been forgotten
            return
        history = [each.message for each in stored if not is_resent(each.message.role)]
        prompt.contents.update((each.message.exact, each.content) for each in stored)
        place = 1 if prompt.messages and is_resent(prompt.messages[0].role) else 0
        prompt.messages[place:place] = history
        prompt.previous_reply = range(place + len(history) - len(past.reply_items), place + len(history))

    def _cut(self, prompt: WholePrompt, request: LinkedRequest) -> None:
        """Cuts after the longest earlier prompt that this one goes on from, if there is one."""
        text = prompt.text
        for start in reversed(range(0, len(text), _ENDING_CHARS)):
            for overhang in reversed(self._overhangs.get(_ending_key(text, start)) or b""):
                length = start + overhang
                for earlier in self._index.before(request, _ending_key(text, length)) if length < len(text) else ():
                    if self._cut_after(prompt, request, earlier, length):
                        return
        prompt.messages, prompt.pieces = [self._made(prompt, text, "user")], [("user", len(text))]

    def _cut_after(self, prompt: WholePrompt, request: LinkedRequest, earlier: LinkedRequest, length: int) -> bool:
        """Cuts the string into the earlier prompt's pieces, its reply and the rest, if it begins with those."""
        past, rest = self._index.prompt_of(earlier), prompt.text[length:]
        if earlier.has_reply:
            echo = rest[: len(rest) - len(rest.lstrip()) + past.reply_length]
            digest = self._made(prompt, echo, "assistant").fingerprint.digest
            if not past.reply_length or digest != earlier.reply.digest:
                return False
            new = [("assistant", len(echo)), ("user", len(rest) - len(echo))]
        elif past.pieces and may_continue_unseen_reply(earlier, request, length):
            new = [("user", len(rest))]
        else:
            return False
        pieces = [*past.pieces, *((role, size) for role, size in new if size)]
        messages, start = [], 0
        for role, size in pieces:
            messages.append(self._made(prompt, prompt.text[start : start + size], role))
            start += size
        if [message.exact for message in messages[: len(past.pieces)]] != past.messages:
            return False
        prompt.messages, prompt.pieces = messages, pieces
        prompt.previous = None if earlier.has_reply else earlier
        return True


class _StoredMessage(msgspec.Struct, frozen=True, gc=False, array_like=True):
    message: PromptMessage
    content: str | Pieces


def _ending_key(text: str, length: int) -> int:
    return key(length, text[max(length - _ENDING_CHARS, 0) : length])
