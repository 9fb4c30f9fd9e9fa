"""What the APIs have in common. A body is its messages, its tools, and the rest, here called its options."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from tracekit.common.jsonio import Json, dumps
from tracekit.wire.profiles import Profile
from tracekit.wire.reply import Reply, count, string

Message = tuple[str, bytes]
"""A role, and the whole message as JSON."""

_TEXT_PARTS = ("text", "input_text", "output_text")
_CONSTRAINTS = (
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs", "structural_tag"),
    *("grammar", "json_schema", "regex", "ebnf", "functions", "output_format"),
)


class Parts(NamedTuple):
    messages: list[Any]
    tools: Any
    options: Json


class Api:
    name: ClassVar[str]
    path: ClassVar[str]
    reply: ClassVar[type[Reply]]
    messages_field: ClassVar[str] = "messages"
    length_fields: ClassVar[tuple[str, ...]] = ("max_tokens",)
    needs_length: ClassVar[bool] = False  # without one, it refuses or stops after a few tokens

    def split(self, body: Json) -> Parts:
        """Takes a body apart. Messages of a shape that is not known stay among the options."""
        options = dict(body)
        tools = options.pop("tools") if options.get("tools") else None
        listed = isinstance(options.get(self.messages_field), list)
        return Parts(options.pop(self.messages_field) if listed else [], tools, options)

    def join(self, messages: list[Message], tools: bytes | None, options: Json) -> bytes:
        """Puts a body together again, copying each message once."""
        pieces = [dumps(options)[:-1]]
        comma = b"," if options else b""
        if tools:
            pieces += comma, b'"tools":', tools
            comma = b","
        if self.messages_field not in options:
            pieces += comma, *self.write_messages(messages)
        return b"".join([*pieces, b"}"])

    def write_messages(self, messages: list[Message]) -> list[bytes]:
        listed = [piece for _, message in messages for piece in (b",", message)]
        return [b'"%b":[' % self.messages_field.encode(), *listed[1:], b"]"]

    def role(self, message: Any) -> str:
        return (string(message.get("role")) if isinstance(message, dict) else "") or "user"

    def message(self, role: str, text: str) -> Any:
        return {"role": role, "content": text}

    def mark_for_caching(self, messages: list[Message]) -> None:
        """Ask for generated messages to be cached, where an API caches only on request."""

    def options_with_length(self, options: Json) -> Json:
        """The part of the options that holds the length and sampling fields."""
        return options

    def own_length(self, options: Json) -> int | None:
        """The limit on output that the body itself sets."""
        fields = self.options_with_length(options)
        return next((count(fields[name]) for name in self.length_fields if count(fields.get(name))), None)

    def set_length(self, options: Json, tokens: int, profile: Profile) -> None:
        self.options_with_length(options)[self.length_fields[0]] = tokens

    def force_length(self, options: Json, profile: Profile) -> None:
        """Keep the model going up to the limit, as far as the server allows."""
        if self.name in profile.ignore_eos:
            fields = self.options_with_length(options)
            fields["ignore_eos"] = True
            fields.pop("stop", None)
            fields.pop("stop_token_ids", None)
            if profile.strips_special_tokens:
                fields["skip_special_tokens"] = False

    def is_constrained(self, options: Json) -> bool:
        """Whether the output must follow a grammar, which forcing its length would break."""
        fields = self.options_with_length(options)
        nested = [fields[name].get("format") for name in ("text", "output_config") if type(fields.get(name)) is dict]
        formats = [fields.get("response_format"), *nested]
        return any(fields.get(name) for name in _CONSTRAINTS) or any(
            isinstance(form, dict) and form.get("type") != "text" for form in formats
        )

    def set_stream(self, options: Json, stream: bool, profile: Profile) -> None:
        options["stream"] = stream


class SystemFieldApi(Api):
    """An API with a field of its own for the system prompt."""

    system_field: str
    system_role: str

    def split(self, body: Json) -> Parts:
        messages, tools, options = super().split(body)
        if options.get(self.system_field) and self.messages_field not in options:
            messages = [{"role": self.system_role, "content": options.pop(self.system_field)}, *messages]
        return Parts(messages, tools, options)

    def write_messages(self, messages: list[Message]) -> list[bytes]:
        opening = b'{"role":"%b","content":' % self.system_role.encode()
        if not messages or not messages[0][1].startswith(opening):
            return super().write_messages(messages)
        system = messages[0][1][len(opening) : -1]
        return [b'"%b":' % self.system_field.encode(), system, b",", *super().write_messages(messages[1:])]


def text_of(message: Any) -> str:
    """A message's visible text, whether it is a string or comes in parts."""
    content = message.get("content") if isinstance(message, dict) else message
    if isinstance(content, list):
        return "".join(part["text"] for part in content if _is_text(part))
    return string(content)


def with_text(message: Any, text: str) -> Any:
    """The message with other visible text. Tool calls, images and cache markers stay as they are."""
    first = iter([text])
    edited = _edit_texts(message, lambda _: next(first, ""))
    if isinstance(edited, dict) and isinstance(edited.get("content"), list):
        edited["content"] = [part for part in edited["content"] if not _is_text(part) or part["text"]]
    return edited


def with_prefix(message: Any, prefix: str, part_type: str = "text") -> Any:
    """The message with `prefix` before all else in its content."""
    content = message.get("content") if isinstance(message, dict) else None
    if isinstance(content, list) and not (content and _is_text(content[0])):
        return {**message, "content": [{"type": part_type, "text": prefix}, *content]}
    first = iter([prefix])
    return _edit_texts(message, lambda text: next(first, "") + text)


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)


def _edit_texts(message: Any, edit: Callable[[str], str]) -> Any:
    if not isinstance(message, dict):
        return edit(message) if isinstance(message, str) else message
    content = message.get("content")
    if isinstance(content, list):
        parts = [{**part, "text": edit(part["text"])} if _is_text(part) else part for part in content]
        return {**message, "content": parts}
    return {**message, "content": edit(content)} if isinstance(content, str) else message
