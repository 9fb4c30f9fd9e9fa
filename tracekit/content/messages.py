"""What a message says, whatever its API and however an app wrapped it before sending it back."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from tracekit.common.jsonio import dumps, loads
from tracekit.wire import conversation
from tracekit.wire.conversation import Media, Message, Other, Text, Tool, ToolCall, ToolOffer, ToolResult
from tracekit.wire.reply import CHARS_PER_TOKEN, string

MEDIA_TOKENS = 800  # an image's or a file's cost has little to do with its bytes
MESSAGE_TOKENS = 4  # what a chat template puts around a message

CountTokens = Callable[[str], float]

ROLES = ["system", "user", "assistant", "tool"]
_MEDIA = re.compile(r"image|audio|video|file\b|document|screenshot")
_DEEPEST = 32


class Part(msgspec.Struct, frozen=True, gc=False):
    kind: str  # text, call or media
    text: str
    call_id: str = ""
    arguments: Any = None


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def tokens_by_length(text: str) -> float:
    return (len(text) if text.isascii() else len(utf8(text))) / CHARS_PER_TOKEN


def shown(message: Message) -> list[Part]:
    """Text, tool calls and media in order. Reasoning is left out, since apps and templates often drop it."""
    return _shown(message.parts)


def _shown(parts: list[conversation.Part]) -> list[Part]:
    found = []
    for part in parts:
        match part:
            case Text():
                found.append(Part("text", part.text))
            case ToolCall(call_id, name, arguments):
                found.append(_call({"name": name, "arguments": arguments}, call_id))
            case ToolResult():
                found += _shown(part.parts)
            case Media(_, url):
                found.append(Part("media", url))
            case ToolOffer(tools):
                found.append(Part("text", tools_text(tools)))
            case Other(what, value):
                found.append(Part("media" if _MEDIA.search(what) else "text", dumps(_canonical(value)).decode()))
    return found


def tools_text(tools: list[Tool | Other]) -> str:
    """Tools, as `Api.read_tools` gives them, in about the words that a template shows them in."""
    listed = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        if isinstance(tool, Tool)
        else tool.value
        for tool in tools
    ]
    return dumps([tool for tool in listed if tool is not None]).decode()


def _call(call: dict[str, Any], call_id: object) -> Part:
    arguments = call.get("arguments") or call.get("input") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = loads(arguments)
    arguments = _canonical(arguments)
    return Part("call", string(call.get("name")) + dumps(arguments).decode(), string(call_id), arguments)


def _canonical(value: Any, depth: int = 0) -> Any:
    """The same for any two serialisations of one value."""
    if isinstance(value, dict) and depth < _DEEPEST:
        return {name: _canonical(inner, depth + 1) for name, inner in sorted(value.items()) if inner is not None}
    if isinstance(value, list) and depth < _DEEPEST:
        return [_canonical(inner, depth + 1) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def visible_text(role: str, parts: list[Part]) -> str:
    text = "".join([part.text for part in parts if part.kind == "text"])
    return text.rpartition("</think>")[2] if role == "assistant" and "<" in text else text


def estimated_tokens(parts: list[Part], count: CountTokens) -> float:
    return sum([MEDIA_TOKENS if part.kind == "media" else count(part.text) for part in parts])


def strings_in(value: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list) and depth < _DEEPEST:
        for inner in value.values() if isinstance(value, dict) else value:
            yield from strings_in(inner, depth + 1)
