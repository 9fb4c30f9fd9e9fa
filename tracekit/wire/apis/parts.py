"""Reads and edits the `content` that most APIs share: a string, or a list of typed parts."""

from collections.abc import Callable
from typing import Any

from tracekit.common.jsonio import Json
from tracekit.wire.conversation import Other, Part, Text
from tracekit.wire.values import mapping, string

_TEXT_TYPES = ("text", "input_text", "output_text")


def read_content(content: Any, read_part: Callable[[Json], list[Part]]) -> list[Part]:
    """`read_part` reads those parts that are not plain text."""
    if type(content) is str:
        return [Text(content)]
    found: list[Part] = []
    for part in content if type(content) is list else () if content is None else [content]:
        if type(part) is str:
            found.append(Text(part))
        elif type(part) is not dict:
            found.append(Other("content of an unknown kind", part))
        elif type(part.get("text")) is str and part.get("type", "text") in _TEXT_TYPES:
            found.append(Text(part["text"]))
        else:
            found += read_part(part)
    return found


def other(value: Json, noun: str) -> Other:
    """An object that the model has no type for, without the cache marker that moves from turn to turn."""
    bare = {name: inner for name, inner in value.items() if name != "cache_control"}
    return Other(f"{string(value.get('type')) or 'untyped'} {noun}", bare)


def text_of(message: Any) -> str:
    """A message's visible text, whether it is a string or comes in parts."""
    content = message.get("content") if isinstance(message, dict) else message
    if isinstance(content, list):
        return "".join(part["text"] for part in content if is_text(part))
    return string(content)


def with_text(message: Any, text: str) -> Any:
    """The message with other visible text. Tool calls, images and cache markers stay as they are."""
    if isinstance(message, str):
        return text
    content = mapping(message).get("content")
    if isinstance(content, str):
        return {**message, "content": text}
    if not isinstance(content, list):
        return message
    edited = []
    for part in content:
        if not is_text(part):
            edited.append(part)
        elif text:  # servers refuse an empty part
            edited.append({**part, "text": text})
            text = ""
    return {**message, "content": edited}


def marked(message: Any, words: str, text_type: str = "text") -> Any:
    """The message with `words` before all else in its content, or None if it has no content."""
    if isinstance(message, str):
        return words + message
    content = mapping(message).get("content")
    return {**message, "content": marked_content(content, words, text_type)} if type(content) in (str, list) else None


def marked_content(content: Any, words: str, text_type: str = "text") -> Any:
    if not isinstance(content, list):
        return words + string(content)
    if content and is_text(content[0]):
        return [{**content[0], "text": words + content[0]["text"]}, *content[1:]]
    return [{"type": text_type, "text": words}, *content]


def described(tool: Json, words: str) -> Json:
    return {**tool, "description": words + string(tool.get("description"))}


def is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_TYPES and isinstance(part.get("text"), str)
