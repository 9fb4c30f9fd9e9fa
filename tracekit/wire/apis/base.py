"""What every API can be asked. A body is its messages, its tools, and the rest, here called its options.

Methods take and give the API's own JSON, except for `read*` and `write*`, which go to and from the conversation
model. Those that take a message or tools leave them unchanged; those that take options change them in place.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from tracekit.common.jsonio import Json, dumps
from tracekit.wire.apis import parts
from tracekit.wire.apis.parts import text_of as text_of
from tracekit.wire.conversation import (
    Message,
    Other,
    OutputFormat,
    Part,
    Reasoning,
    Settings,
    Tool,
    ToolOffer,
    plain_role,
)
from tracekit.wire.profiles import Profile
from tracekit.wire.reply import Reply
from tracekit.wire.values import count, mapping, mappings, string

Encoded = tuple[str, bytes]
"""A role, and the whole message as JSON."""

Lose = Callable[[str], None]
"""Is told of each thing that an API cannot carry."""

_CONSTRAINTS = (
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs", "structural_tag"),
    *("grammar", "json_schema", "regex", "ebnf", "functions"),
)
_LEAST_THINKING_BUDGET = 1024  # Anthropic, vLLM and SGLang all refuse less


class Parts(NamedTuple):
    messages: list[Any]
    tools: Any
    options: Json


class Api:
    name: ClassVar[str]
    path: ClassVar[str]
    other_paths: ClassVar[tuple[str, ...]] = ()  # recorded as this API, and replayed at `path`
    reply: ClassVar[type[Reply]]
    messages_field: ClassVar[str] = "messages"
    length_fields: ClassVar[tuple[str, ...]] = ("max_tokens",)
    least_length_field: ClassVar[str] = "min_tokens"
    generates: ClassVar[bool] = True  # otherwise it embeds or ranks a batch of texts, and has no first token
    has_query: ClassVar[bool] = False  # a batch's first message is a query, which the model reads with each text
    needs_length: ClassVar[bool] = False  # without one, it refuses or stops after a few tokens
    has_roles: ClassVar[bool] = True  # otherwise its messages are strings, which run together into one prompt
    stores_replies: ClassVar[bool] = False  # a request can name an earlier reply in place of its history
    usage_is_optional: ClassVar[bool] = False  # a stream has counts only under stream_options.include_usage
    sampling_names: ClassVar[dict[str, str]] = {}  # its own name for each field of `Settings.sampling` that it takes
    acting_options: ClassVar[tuple[str, ...]] = ()  # with these, a request acts on the world outside the model

    # The body

    def is_call(self, body: Json) -> bool:
        """Whether a body that was sent to this API's route asks a model for something."""
        return body.get(self.messages_field) is not None

    def likeness(self, body: Json) -> int:
        """For a log that names no route: 0 if the body is not of this API, and the more the surer that it is."""
        return int(self.messages_field in body)

    def split(self, body: Json) -> Parts:
        """Takes a body apart. Messages of a shape that is not known stay among the options."""
        options = dict(body)
        tools = options.pop("tools") if options.get("tools") else None
        listed = isinstance(options.get(self.messages_field), list)
        return Parts(options.pop(self.messages_field) if listed else [], tools, options)

    def join(self, messages: list[Encoded], tools: bytes | None, options: Json) -> bytes:
        """Puts a body together again, copying each message once."""
        pieces = [dumps(options)[:-1]]
        comma = b"," if options else b""
        if tools:
            pieces += comma, b'"tools":', tools
            comma = b","
        if self.unsplit_prompt(options) is None and self.messages_field not in options:
            pieces += comma, *self.join_messages(messages)
        return b"".join([*pieces, b"}"])

    def join_messages(self, messages: list[Encoded]) -> list[bytes]:
        listed = [piece for _, message in messages for piece in (b",", message)]
        return [b'"%b":[' % self.messages_field.encode(), *listed[1:], b"]"]

    def unsplit_prompt(self, options: Json) -> Any:
        """A prompt that `split` left among the options: token ids, or a list of prompts. Otherwise None."""
        return options.get(self.messages_field)

    def headers(self, options: Json) -> dict[str, str]:
        """Those that the body needs."""
        return {}

    # To and from the conversation model

    def role(self, message: Any) -> str:
        """The role that a trace stores beside the message."""
        return string(mapping(message).get("role")) or "user"

    def read(self, message: Any, role: str | None = None) -> Message:
        """The message as the model will see it. `role` is the trace's, for a message that names none."""
        return Message(plain_role(role or self.role(message)), self.read_parts(message))

    def read_parts(self, message: Any) -> list[Part]:
        raise NotImplementedError

    def write(self, message: Message, lose: Lose) -> list[Any]:
        """The message as one or more of this API's. Tool results stand in a user's message."""
        raise NotImplementedError

    def read_tools(self, tools: Any) -> list[Tool | Other]:
        return []

    def write_tools(self, tools: list[Tool]) -> Any:
        """None if the API takes no tools."""

    def read_settings(self, options: Json) -> Settings:
        """Takes what it understands out of the options."""
        fields = self.options_with_length(options)
        found = {name: fields.pop(own, None) for name, own in self.sampling_names.items()}
        return Settings(sampling={name: value for name, value in found.items() if value is not None})

    def write_settings(self, settings: Settings, lose: Lose) -> Json:
        options: Json = {}
        for name, value in settings.sampling.items():
            if name in self.sampling_names:
                self.options_with_length(options)[self.sampling_names[name]] = value
            elif value and (name, value) != ("n", 1):
                lose(f"the field {name}")
        return options

    def message(self, role: str, text: str) -> Any:
        """A message of plain text."""
        return {"role": role, "content": text}

    # Changing a recorded message

    def with_mark(self, message: Any, words: str) -> Any:
        """The message with `words` at the first place that the model reads, or None if it has no such place."""
        return parts.marked(message, words)

    def marked_tools(self, tools: Any, words: str) -> Any:
        """The tools with `words` opening the first description. Unchanged if none can have one."""
        for at, tool in enumerate(tools if isinstance(tools, list) else ()):
            if marked := self.marked_tool(mapping(tool), words):
                return [*tools[:at], marked, *tools[at + 1 :]]
        return tools

    def marked_tool(self, tool: Json, words: str) -> Json | None:
        return None

    def mark_unsplit_prompt(self, options: Json, words: str) -> None:
        """Puts `words` before each prompt of a list. Token ids stay as they are."""
        if isinstance(prompts := options.get(self.messages_field), list):
            options[self.messages_field] = [words + each if type(each) is str else each for each in prompts]

    def with_reply(self, message: Any, text: str | None, reasoning: str | None = None) -> Any:
        """A past reply with other text and reasoning, where it had some. None keeps it. Tool calls stay."""
        return message if text is None else parts.with_text(message, text)

    def is_signed(self, message: Any) -> bool:
        """Whether the message holds signed or encrypted reasoning."""
        return any(isinstance(part, Reasoning) and part.signed for part in self.read_parts(message))

    def refuses_signed(self, profile: Profile, *, prefix_changed: bool) -> bool:
        """Whether the server would refuse recorded reasoning that is signed, so that `with_signed` is needed."""
        return False

    def refuses_unsigned(self, profile: Profile) -> bool:
        """Whether the server would refuse past reasoning that it did not make itself."""
        return False

    def with_signed(self, message: Any, live: Sequence[Json] = ()) -> Any:
        """The message without its recorded signatures, and with a live reply's `signed` reasoning if that is given.

        None if nothing is left of it.
        """
        return message

    def accepted_form(self, message: Any, profile: Profile) -> Any:
        """The message in an older form that says the same, if the server lacks its own. Otherwise the same object."""
        return message

    def offers_tools(self, message: Any) -> bool:
        """Whether the message itself offers tools, as the body's list does."""
        return False

    def mark_for_caching(self, messages: list[Encoded]) -> None:
        """Ask for generated messages to be cached, where an API caches only on request."""

    # Side effects. `wire.effects` is the way in.

    def is_hosted(self, tool: Json) -> bool:
        """Whether the server itself would run the tool."""
        return False

    def without_hosted(self, message: Any) -> tuple[Any, list[Json]]:
        """A message that `offers_tools`, without the hosted ones, and those."""
        return message, []

    def stop_storing(self, options: Json, profile: Profile, *, chains: bool) -> list[str]:
        """Takes out what would make the server keep the request, and names it."""
        return ["store"] if options.get("store") is True and options.pop("store") else []

    # Stored conversations

    def previous_reply(self, options: Json) -> str | None:
        """The id of the stored reply that the request continues."""
        return None

    def continue_from(self, options: Json, reply_id: str | None) -> None:
        """Name the stored reply that stands for the history. With None, the request holds its whole history."""

    def stored_conversation(self, options: Json) -> str | None:
        """The id of the conversation that the server puts before the messages, and then appends to."""
        return None

    def is_stored(self, options: Json) -> bool:
        """Whether a later request can continue this one's reply."""
        return False

    def is_resent(self, role: str) -> bool:
        """Whether a message of this role is sent with each request, and not inherited from a stored reply."""
        return False

    # Who sent it

    def session_of(self, options: Json) -> str | None:
        return string(options.get("session_id")) or self.stored_conversation(options)

    def caller_of(self, options: Json) -> str | None:
        names = ("user", "safety_identifier", "prompt_cache_key")
        callers = [*map(options.get, names), mapping(options.get("metadata")).get("user_id")]
        return next(filter(None, map(string, callers)), None)

    # The model, the length and streaming

    def set_model(self, options: Json, name: str) -> None:
        options["model"] = name

    def options_with_length(self, options: Json) -> Json:
        """The part of the options that holds the length and sampling fields."""
        return options

    def choices(self, options: Json) -> int:
        """How many replies the request asks for."""
        return count(self.options_with_length(options).get("n")) or 1

    def own_length(self, options: Json) -> int | None:
        """The limit on output that the body itself sets."""
        fields = self.options_with_length(options)
        return next((count(fields[name]) for name in self.length_fields if count(fields.get(name))), None)

    def length_field(self, profile: Profile) -> str:
        return self.length_fields[0]

    def remove_length(self, options: Json) -> None:
        for name in self.length_fields:
            self.options_with_length(options).pop(name, None)

    def set_length(self, options: Json, tokens: int, profile: Profile) -> int:
        """Limits the output, and lowers what must stay within the limit. Returns it, which is more if it has to be."""
        tokens = max(tokens, profile.least_length.get(self.name, 1))
        if budget := count(mapping(options.get("thinking")).get("budget_tokens")):
            budget = min(budget, max(tokens - 1, _LEAST_THINKING_BUDGET))
            options["thinking"] = options["thinking"] | {"budget_tokens": budget}
            tokens = max(tokens, budget + 1)
        self.remove_length(options)
        fields = self.options_with_length(options)
        fields[self.length_field(profile)] = tokens
        if (count(fields.get(self.least_length_field)) or 0) > tokens:
            fields[self.least_length_field] = tokens
        return tokens

    def force_length(self, options: Json, profile: Profile, tokens: int | None = None) -> bool:
        """Keep the model going up to the limit, or for `tokens` at least. False if the server has no way to."""
        fields = self.options_with_length(options)
        if self.name in profile.ignore_eos:
            fields["ignore_eos"] = True
            if profile.strips_special_tokens:
                fields["skip_special_tokens"] = False
        elif self.name in profile.min_tokens and (limit := self.own_length(options)):
            fields[self.least_length_field] = min(tokens or limit, limit)
        else:
            return False
        fields.pop(self.sampling_names.get("stop", "stop"), None)
        fields.pop("stop_token_ids", None)
        return True

    def is_constrained(self, options: Json) -> bool:
        """Whether the output must follow a grammar, which forcing its length would break."""
        fields = self.options_with_length(options)
        return any(fields.get(name) for name in _CONSTRAINTS) or self.output_format(options) is not None

    def output_format(self, options: Json) -> OutputFormat | None:
        return None

    def set_stream(self, options: Json, stream: bool, profile: Profile) -> None:
        options["stream"] = stream
        if self.usage_is_optional:
            options.pop("stream_options", None)
            if stream and profile.usage:
                running = {"continuous_usage_stats": True} if profile.running_usage else {}
                options["stream_options"] = {"include_usage": True, **running}

    def offered_tools(self, messages: Sequence[Any], tools: Any) -> list[Tool]:
        """All the tools that a request offers, in its list and among its messages."""
        offers = [part for each in messages if self.offers_tools(each) for part in self.read_parts(each)]
        later = [tool for part in offers if isinstance(part, ToolOffer) for tool in part.tools]
        return [tool for tool in (*self.read_tools(mappings(tools)), *later) if isinstance(tool, Tool)]


class SystemFieldApi(Api):
    """An API with a field of its own for the system prompt, which a trace keeps as a first message."""

    system_field: str
    system_role: str

    def split(self, body: Json) -> Parts:
        messages, tools, options = super().split(body)
        if options.get(self.system_field) and self.messages_field not in options:
            messages = [{"role": self.system_role, "content": options.pop(self.system_field)}, *messages]
        return Parts(messages, tools, options)

    def join_messages(self, messages: list[Encoded]) -> list[bytes]:
        opening = b'{"role":"%b","content":' % self.system_role.encode()
        if not messages or not messages[0][1].startswith(opening):
            return super().join_messages(messages)
        system = messages[0][1][len(opening) : -1]
        return [b'"%b":' % self.system_field.encode(), system, b",", *super().join_messages(messages[1:])]
