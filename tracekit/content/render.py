"""Turns a trace's messages into the bytes of a request. Each message is rendered once, however many turns hold it."""

from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from tracekit.common.jsonio import dumps, loads
from tracekit.content.filler import SALT_WORDS, Filler, seeded_words
from tracekit.trace.ids import key_of
from tracekit.wire.apis.base import Api, Message, text_of, with_prefix, with_text


class Block(msgspec.Struct, gc=False):
    id: int
    tokens: int


class TraceMessage(msgspec.Struct, gc=False):
    role: str
    json: str | None = None
    blocks: list[Block] | None = None
    reply_to: int | None = None


class Template(msgspec.Struct, frozen=True):
    """What a server's tokenizer and chat template make of a prompt, in tokens."""

    per_word: float = 1.0
    opening: float = 0.0  # around a first message that is a user's; some templates add a system prompt here
    system_opening: float = 0.0  # around a first message that is a system prompt
    per_message: float = 0.0  # around each later one


class LiveReply(NamedTuple):
    """The visible text that the server really sent."""

    text: str
    tokens: int
    as_long_as_recorded: bool  # in tokens


class Link:
    """A rendered message, and through `previous` the conversation up to it."""

    __slots__ = ("data", "depth", "excess", "previous", "role")

    def __init__(self, previous: "Link | None", role: str, data: bytes, excess: float = 0.0) -> None:
        self.previous = previous
        self.depth: int = previous.depth + 1 if previous else 1
        self.role = role
        self.data = data  # with text, the message's JSON; without, its escaped words
        self.excess = excess  # tokens rendered so far less tokens traced, which the next message makes up


def first_links(last: Link | None, keep: int | None) -> Link | None:
    while last and keep is not None and last.depth > keep:
        last = last.previous
    return last


class Renderer:
    def __init__(self, api: Api, template: Template, filler: Filler, salt: str | None) -> None:
        self._api, self._template, self._filler = api, template, filler
        self._salt = "" if salt is None else "".join(seeded_words(salt, SALT_WORDS))
        self._key = 0 if salt is None else key_of(salt)
        self._wrappers = {role: dumps(api.message(role, "@")).split(b"@") for role in ("system", "user", "assistant")}

    def extend(self, previous: Link | None, message: TraceMessage, live: LiveReply | None = None) -> Link:
        """The conversation with one more message. `live` takes the place of a recorded reply."""
        if message.json is None:
            return self._generate(previous, message, live)
        if live is None and (previous or not self._salt):
            return Link(previous, message.role, message.json.encode())
        edited = loads(message.json)
        if live is not None and (recorded := text_of(edited)):
            edited = with_text(edited, _fitted(live, recorded))
        if previous is None and self._salt:
            edited = with_prefix(
                edited, f"{self._salt[1:]} ", "input_text" if self._api.name == "responses" else "text"
            )
        return Link(previous, message.role, dumps(edited))

    def messages(self, last: Link | None, *, generated: bool) -> list[Message]:
        links = []
        while last:
            links.append(last)
            last = last.previous
        if not generated:
            return [(link.role, link.data) for link in reversed(links)]
        # Many templates insist that roles alternate, so neighbours of one role become one message.
        runs: list[tuple[str, list[bytes]]] = []
        for link in reversed(links):
            if not runs or runs[-1][0] != link.role:
                runs.append((link.role, [self._wrappers[link.role][0]]))
            runs[-1][1].append(link.data)
        messages = [(role, b"".join([*pieces, self._wrappers[role][1]])) for role, pieces in runs]
        self._api.mark_for_caching(messages)
        return messages

    def tools(self, tools: str | None) -> bytes | None:
        return None if tools is None else _salted_tools(tools, self._salt)

    def _generate(self, previous: Link | None, message: TraceMessage, live: LiveReply | None) -> Link:
        template, blocks, role = self._template, message.blocks or [], message.role
        # A tool's result needs a call before it, and a system prompt has to come first.
        if role != "assistant" and (role != "system" or (previous and previous.role != "system")):
            role = "user"
        if previous:
            pieces, excess = [], previous.excess + (template.per_message if role != previous.role else 0)
        else:
            pieces, excess = [self._salt.encode()], template.system_opening if role == "system" else template.opening
            excess += SALT_WORDS * template.per_word if self._salt else 0
        if live is not None:
            return Link(previous, role, b"".join([*pieces, self._fitted_words(live, blocks)]), excess)
        # A reply keeps its whole length, as a live one does, so the message after it makes room for the template.
        carried, excess = (excess, 0.0) if role == "assistant" else (0.0, excess)
        text, key, per_word, opening = self._filler.text, self._key, template.per_word, len(pieces)
        for block in blocks:
            if (words := round((block.tokens - excess) / per_word)) > 0:
                pieces.append(text(block.id ^ key, words))
                excess += words * per_word
            excess -= block.tokens
        if len(pieces) == opening:  # servers refuse an empty message
            pieces.append(text(blocks[-1].id ^ key, 1))
            excess += per_word
        return Link(previous, role, b"".join(pieces), carried + excess)

    def _fitted_words(self, live: LiveReply, blocks: list[Block]) -> bytes:
        wanted, have = max(sum(block.tokens for block in blocks), 1), live.tokens if live.text.strip() else 0
        if have >= wanted:
            return dumps(live.text[: -(-len(live.text) * wanted // have)])[1:-1]
        words = max(round((wanted - have) / self._template.per_word), 1)
        return dumps(live.text)[1:-1] + self._filler.text(blocks[0].id ^ self._key, words)


def _fitted(live: LiveReply, recorded: str) -> str:
    """The live text, cut or padded to the recorded length. One of as many tokens stays whole, as the cache has it."""
    if live.as_long_as_recorded and len(recorded) / 1.5 <= len(live.text) <= len(recorded) * 1.5:
        return live.text
    return live.text[: len(recorded)] + recorded[len(live.text) :]


@lru_cache(maxsize=256)
def _salted_tools(tools: str, salt: str) -> bytes:
    """Templates differ in whether tools or messages come first, so the salt goes into both."""
    listed: Any = loads(tools) if salt else None
    for tool in listed if isinstance(listed, list) else ():
        described = tool.get("function", tool) if isinstance(tool, dict) else None
        if isinstance(described, dict) and (
            described is not tool or {"description", "parameters", "input_schema"} & set(tool)
        ):
            described["description"] = f"{salt[1:]} {described.get('description') or ''}"
            return dumps(listed)
    return tools.encode()
