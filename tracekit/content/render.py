"""Turns a trace's messages into the bytes of a request. Each message is rendered once, however many turns hold it."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from tracekit.common.jsonio import Json, dumps, loads
from tracekit.content.filler import SALT_WORDS, Filler, salt_words
from tracekit.content.warm import NO_MESSAGES, WHOLE, WarmPrefixes, longest_text, message_key, with_text_replaced
from tracekit.trace.ids import key_of
from tracekit.wire.apis.base import Api, Encoded
from tracekit.wire.convert import Conversion, Converted
from tracekit.wire.effects import without_hosted_tools
from tracekit.wire.profiles import Profile

ONLY_WHEN_ASKED = " (--hosted-tools sends those)"
_SIMILAR_LENGTH = 1.5  # texts of as many tokens differ in their characters by less than this factor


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
    """What the server really sent."""

    text: str
    tokens: int  # of the text
    as_long_as_recorded: bool  # in tokens, reasoning included
    reasoning: str = ""
    signed: Sequence[Json] = ()  # signed reasoning, as the API takes it back


class Salts(NamedTuple):
    """Warm prefixes get the run's salt, and all else the lap's. On the first lap, the two are the same."""

    run: str | None = None
    lap: str | None = None
    warm: WarmPrefixes = WarmPrefixes()


class Link:
    """A rendered message, and through `previous` the conversation up to it."""

    __slots__ = (
        *("data", "depth", "previous", "role", "salt"),
        *("excess",),  # without text
        *("converted", "is_changed", "offers_tools", "unplaced", "warm_key"),  # with text
    )

    def __init__(self, previous: "Link | None", role: str, data: bytes = b"") -> None:
        self.previous, self.role = previous, role
        self.depth: int = previous.depth + 1 if previous else 1
        self.data = data  # with text, the message's JSON, unless it is left out; without, its escaped words
        self.salt: str | None = previous.salt if previous else None  # the one that opens the conversation
        self.excess = 0.0  # tokens rendered so far less tokens traced, which the next message makes up
        self.converted: Converted | None = None
        self.is_changed: bool = previous.is_changed if previous else False  # from what was recorded
        self.offers_tools: bool = previous.offers_tools if previous else False
        self.unplaced: str = previous.unplaced if previous else ""  # salt words that no message has had a place for
        self.warm_key: int | None = None  # on a later lap, while all of the conversation is warm


def first_links(last: Link | None, keep: int | None) -> Link | None:
    while last and keep is not None and last.depth > keep:
        last = last.previous
    return last


def recorded_messages(last: Link | None) -> list[Encoded]:
    return [(link.role, link.data) for link in _in_order(last) if link.data]


def _in_order(last: Link | None) -> Iterator[Link]:
    links = []
    while last:
        links.append(last)
        last = last.previous
    return reversed(links)


class BlockRenderer:
    """Makes up the text of a trace that has none."""

    def __init__(self, api: Api, template: Template, filler: Filler, salts: Salts) -> None:
        self._api, self._template, self._filler, self._salts = api, template, filler, salts
        self._run_key, self._lap_key = (0 if salt is None else key_of(salt) for salt in (salts.run, salts.lap))
        self._warm = salts.warm.blocks
        self._wrappers = {role: dumps(api.message(role, "@")).split(b"@") for role in ("system", "user", "assistant")}

    def extend(self, previous: Link | None, message: TraceMessage, live: LiveReply | None = None) -> Link:
        """The conversation with one more message. `live` takes the place of a recorded reply."""
        template, blocks, role = self._template, message.blocks or [], message.role
        # A tool's result needs a call before it, and a system prompt has to come first.
        if role != "assistant" and (role != "system" or (previous and previous.role != "system")):
            role = "user"
        link, pieces = Link(previous, role), []
        if previous:
            excess = previous.excess + (template.per_message if role != previous.role else 0)
        else:
            excess = template.system_opening if role == "system" else template.opening
            link.salt = self._salts.run if blocks[0].id in self._warm else self._salts.lap
            if link.salt is not None:
                pieces.append(f" {salt_words(link.salt).rstrip()}".encode())
                excess += SALT_WORDS * template.per_word
        if live is not None:
            pieces.append(self._fitted_words(live, blocks))
        elif role == "assistant":
            # A reply keeps its whole length, as a live one does, so the message after it makes room for the template.
            excess += self._add_words(pieces, blocks, 0.0)
        else:
            excess = self._add_words(pieces, blocks, excess)
        link.data, link.excess = b"".join(pieces), excess
        return link

    def messages(self, last: Link | None) -> list[Encoded]:
        # Many templates insist that roles alternate, so neighbours of one role become one message.
        runs: list[tuple[str, list[bytes]]] = []
        for link in _in_order(last):
            if not runs or runs[-1][0] != link.role:
                runs.append((link.role, [self._wrappers[link.role][0]]))
            runs[-1][1].append(link.data)
        messages = [(role, b"".join([*pieces, self._wrappers[role][1]])) for role, pieces in runs]
        self._api.mark_for_caching(messages)
        return messages

    def _add_words(self, pieces: list[bytes], blocks: list[Block], excess: float) -> float:
        """Adds the blocks' words, less `excess` tokens, and returns the excess that is left."""
        text, per_word, before = self._filler.text, self._template.per_word, len(pieces)
        warm, run_key, lap_key = self._warm, self._run_key, self._lap_key
        for block in blocks:
            if (words := round((block.tokens - excess) / per_word)) > 0:
                pieces.append(text(block.id ^ (run_key if block.id in warm else lap_key), words))
                excess += words * per_word
            excess -= block.tokens
        if len(pieces) == before:  # servers refuse an empty message
            pieces.append(text(self._seed(blocks[-1]), 1))
            excess += per_word
        return excess

    def _fitted_words(self, live: LiveReply, blocks: list[Block]) -> bytes:
        wanted, have = max(sum(block.tokens for block in blocks), 1), live.tokens if live.text.strip() else 0
        if have >= wanted:
            return dumps(live.text[: -(-len(live.text) * wanted // have)])[1:-1]
        words = max(round((wanted - have) / self._template.per_word), 1)
        return dumps(live.text)[1:-1] + self._filler.text(self._seed(blocks[0]), words)

    def _seed(self, block: Block) -> int:
        return block.id ^ (self._run_key if block.id in self._warm else self._lap_key)


class TextRenderer:
    """Sends recorded messages with as few changes as it can. `left_out` gathers the names of what it does not send."""

    def __init__(
        self, source: Api, target: Api, profile: Profile, salts: Salts, left_out: set[str], *, hosted_tools: bool
    ) -> None:
        self._api, self._profile, self._salts = source, profile, salts
        self._left_out, self._hosted_tools = left_out, hosted_tools
        self._conversion = None if target is source else Conversion(source, target, profile)
        if self._conversion:
            self._conversion.lost = left_out

    def extend(self, previous: Link | None, message: TraceMessage, live: LiveReply | None = None) -> Link:
        """The conversation with one more message. `live` takes the place of a recorded reply."""
        api, link, json = self._api, Link(previous, message.role), message.json or "null"
        edited = recorded = loads(json)
        if api.offers_tools(recorded):
            link.offers_tools = True
            if not self._hosted_tools:
                edited, hosted = without_hosted_tools(api, recorded)
                self._left_out.update(name + ONLY_WHEN_ASKED for name in hosted)
        if message.role == "assistant" or live:
            edited = self._as_reply(edited, message.role, live, prefix_changed=link.is_changed)
        if edited is not None:
            edited = self._salted(link, edited, recorded)
        link.is_changed |= edited is not recorded
        if self._conversion:
            # The pieces of a plain prompt have no roles, but the trace knows which of them were replies.
            role = "assistant" if message.reply_to is not None and not api.has_roles else message.role
            link.converted = self._conversion.extend(previous.converted if previous else None, edited, role)
        elif edited is not None:
            edited = api.accepted_form(edited, self._profile)
            link.data = json.encode() if edited is recorded else dumps(edited)
        return link

    def parts(self, last: Link | None, tools: str | None, options: Json) -> tuple[list[Encoded], bytes | None, Json]:
        """The arguments for the target's `join`."""
        salt = last.salt if last else self._salts.lap
        # Templates differ in whether tools or messages come first, so the salt goes into both.
        salted_tools = None if tools is None else _salted_tools(self._api, tools, salt)
        if last is None and salt is not None:
            self._api.mark_unsplit_prompt(options, salt_words(salt))
        if self._conversion:
            return self._conversion.request(last.converted if last else None, salted_tools, options)
        return recorded_messages(last), salted_tools, options

    def _as_reply(self, message: Any, role: str, live: LiveReply | None, *, prefix_changed: bool) -> Any:
        """A past reply with the live one's words, and only signatures that hold. None if nothing is left of it."""
        api, profile, signed = self._api, self._profile, live.signed if live else ()
        is_signed = self._conversion is None and api.is_signed(message)
        if live:
            recorded = api.read(message, role)
            # The cache holds the reply as it was made, but only a prompt with the same parts can hit all of it.
            whole = live.as_long_as_recorded and (bool(recorded.reasoning) or not live.reasoning)
            text = _fitted(live.text, recorded.text, whole) if recorded.text else None
            is_sealed = is_signed and api.refuses_unsigned(profile)
            reasoning = None if is_sealed else _fitted(live.reasoning, recorded.reasoning, whole)
            message = api.with_reply(message, text, reasoning or None)
        if is_signed and api.refuses_signed(profile, prefix_changed=prefix_changed or bool(signed)):
            message = api.with_signed(message, signed)
            if not signed:
                self._left_out.add("signed or encrypted reasoning, which this server would refuse")
        return message

    def _salted(self, link: Link, message: Any, recorded: Any) -> Any:
        api, salts, previous = self._api, self._salts, link.previous
        key_before = previous.warm_key if previous else NO_MESSAGES if salts.lap != salts.run else None
        warm_chars = None
        if key_before is not None and salts.warm.messages:
            read = api.read(recorded, link.role)
            key = message_key(key_before, read)
            warm_chars = salts.warm.messages.get(key)
            if warm_chars == WHOLE:
                link.warm_key = key
            elif warm_chars is not None:
                text = longest_text(read)
                marked = f"{text[:warm_chars]} {salt_words(salts.lap)}{text[warm_chars:]}"
                message = with_text_replaced(message, text, marked)
            elif previous:
                link.unplaced += salt_words(salts.lap)
        if previous is None:
            link.salt = salts.lap if warm_chars is None else salts.run
            link.unplaced = salt_words(link.salt)
        if not link.unplaced or (salted := api.with_mark(message, link.unplaced)) is None:
            return message
        if not api.offers_tools(message):  # a template may put those after the next message
            link.unplaced = ""
        return salted


def _fitted(live: str, recorded: str, may_stay_whole: bool) -> str:
    """The live text, cut or padded to the recorded length."""
    if may_stay_whole and len(recorded) / _SIMILAR_LENGTH <= len(live) <= len(recorded) * _SIMILAR_LENGTH:
        return live
    return live[: len(recorded)] + recorded[len(live) :]


@lru_cache(maxsize=256)
def _salted_tools(api: Api, tools: str, salt: str | None) -> bytes:
    return tools.encode() if salt is None else dumps(api.marked_tools(loads(tools), salt_words(salt)))
