"""OpenAI Responses. Its `instructions` are kept as a first message with the role `instructions`."""

from collections.abc import Sequence
from typing import Any, ClassVar

from tracekit.common.jsonio import Json, dumps
from tracekit.wire.apis import parts
from tracekit.wire.apis.base import Encoded, Lose, Parts, SystemFieldApi
from tracekit.wire.apis.chat import read_format, write_function
from tracekit.wire.apis.responses_reply import ResponsesReply, name_of, reasoning_of
from tracekit.wire.conversation import (
    Media,
    Message,
    Other,
    OutputFormat,
    Part,
    Reasoning,
    Settings,
    Text,
    Tool,
    ToolCall,
    ToolOffer,
    ToolResult,
    arguments_of,
    free_text_call,
    free_text_tool,
    lines_of,
)
from tracekit.wire.profiles import Profile
from tracekit.wire.values import flag, mapping, mappings, present, string

_AGENT_MESSAGE = "agent_message"  # what one of Codex's agents says to another
_CIPHERTEXT = "gAAAA"  # how a Fernet token begins
_TOOLS_THAT_DO_NOT_ACT = (
    *("function", "custom", "namespace", "tool_search", "clock"),
    *("local_shell", "apply_patch", "computer", "computer_use_preview"),  # the app runs these
)


class Responses(SystemFieldApi):
    name = "responses"
    path = "/v1/responses"
    other_paths = ("/v1/responses/compact",)
    reply = ResponsesReply
    messages_field = "input"
    length_fields = ("max_output_tokens",)
    system_field = system_role = "instructions"
    stores_replies = True
    sampling_names: ClassVar = {
        name: name
        for name in ("temperature", "top_p", "prompt_cache_key", "cache_salt", "priority", "chat_template_kwargs")
    }

    def is_call(self, body: Json) -> bool:
        return any(body.get(name) is not None for name in ("input", "previous_response_id", "conversation"))

    def split(self, body: Json) -> Parts:
        return super().split({**body, "input": [body["input"]]} if isinstance(body.get("input"), str) else body)

    def join_messages(self, messages: list[Encoded]) -> list[bytes]:
        # An input that was one bare string goes out as one again. Among other items, it is a user's message.
        *leading, (_, last) = messages or [("", b"")]
        if last.startswith(b'"') and all(role == self.system_role for role, _ in leading):
            return [*super().join_messages(leading)[:-2], b'"input":', last]
        wrap = b'{"role":"user","content":%b}'
        return super().join_messages([(role, wrap % item if item[:1] == b'"' else item) for role, item in messages])

    def role(self, message: Any) -> str:
        if not isinstance(message, dict) or "role" in message:
            return super().role(message)
        if message.get("type") == _AGENT_MESSAGE:
            return "user"
        return "tool" if string(message.get("type")).endswith("_output") else "assistant"

    def message(self, role: str, text: str) -> Any:
        if role == "assistant":
            return {"type": "message", "role": role, "content": [{"type": "output_text", "text": text}]}
        return super().message(role, text)

    def read_parts(self, message: Any) -> list[Part]:
        if type(message) is not dict:
            return parts.read_content(message, _read_part)
        kind, call_id = string(message.get("type")), string(message.get("call_id"))
        if kind == "additional_tools":
            return [ToolOffer(self.read_tools(message.get("tools")))]
        if kind in ("", "message", _AGENT_MESSAGE) or ("role" in message and "content" in message):
            return parts.read_content(message.get("content"), _read_part)
        if kind == "reasoning":
            return [Reasoning(reasoning_of(message), bool(message.get("encrypted_content")))]
        if kind == "custom_tool_call":
            return [free_text_call(call_id, name_of(message), string(message.get("input")))]
        if kind.endswith("_call") and (call_id or kind == "function_call"):  # the app's own tools, such as local_shell
            given = message.get("arguments") or message.get("action") or message.get("operation") or {}
            arguments = given if isinstance(given, str) else dumps(given).decode()
            return [ToolCall(call_id, name_of(message) or kind.removesuffix("_call"), arguments)]
        if kind.endswith("_output"):
            return [ToolResult(call_id or string(message.get("id")), _read_output(message))]
        return [parts.other(message, "items")]

    def write(self, message: Message, lose: Lose) -> list[Any]:
        if message.role == "system":
            return [{"role": self.system_role, "content": lines_of(message.parts)}]
        items: list[Json] = []
        if reasoning := message.reasoning:
            content = [{"type": "reasoning_text", "text": reasoning}]
            items.append({"type": "reasoning", "id": "rs_0", "summary": [], "content": content})
        if message.role == "assistant" and (text := lines_of(message.parts)):
            items.append(self.message("assistant", text))
        for part in message.parts:
            if isinstance(part, ToolCall):
                arguments = dumps(arguments_of(part)).decode()
                items.append({"type": "function_call", "call_id": part.id, "name": part.name, "arguments": arguments})
            elif isinstance(part, ToolResult):
                items.append(
                    {
                        "type": "function_call_output",
                        "call_id": part.call_id,
                        "output": _write_content(part.parts, lose),
                    }
                )
        if message.role == "user" and ((said := _write_content(message.parts, lose)) or not items):
            items.append({"role": "user", "content": said})
        return items

    def read_tools(self, tools: Any) -> list[Tool | Other]:
        found: list[Tool | Other] = []
        for tool in mappings(tools):
            if tool.get("type") != "namespace":
                found += _read_tool(tool)
                continue
            for member in mappings(tool.get("tools")):
                found += _read_tool(member | {"namespace": tool.get("name")})
        return found

    def write_tools(self, tools: list[Tool]) -> Any:
        return [{"type": "function", **write_function(tool), "parameters": tool.parameters} for tool in tools]

    def output_format(self, options: Json) -> OutputFormat | None:
        return read_format(mapping(mapping(options.get("text")).get("format")))

    def read_settings(self, options: Json) -> Settings:
        settings = super().read_settings(options)
        settings.output_format = self.output_format(options)
        settings.reasoning_effort = string(mapping(options.get("reasoning")).get("effort")) or None
        settings.parallel_tool_calls = flag(options.get("parallel_tool_calls"))
        for name in ("text", "reasoning", "parallel_tool_calls", "include", "previous_response_id"):
            options.pop(name, None)
        choice = mapping(options.get("tool_choice"))
        if choice.get("type") in ("function", "custom"):
            settings.required_tool = name_of(options.pop("tool_choice"))
        elif options.get("tool_choice") in ("auto", "none", "required"):
            settings.tool_choice = options.pop("tool_choice")
        return settings

    def write_settings(self, settings: Settings, lose: Lose) -> Json:
        named = settings.required_tool and {"type": "function", "name": settings.required_tool}
        wanted, text = settings.output_format, None
        if wanted and wanted.schema is None:
            text = {"format": present(type="json_object")}
        elif wanted:
            text = {"format": present(type="json_schema", name=wanted.name, schema=wanted.schema, strict=wanted.strict)}
        return super().write_settings(settings, lose) | present(
            tool_choice=named or settings.tool_choice,
            parallel_tool_calls=settings.parallel_tool_calls,
            text=text,
            reasoning=settings.reasoning_effort and {"effort": settings.reasoning_effort},
        )

    def with_mark(self, message: Any, words: str) -> Any:
        item = mapping(message)
        if self.offers_tools(item):
            marked = self.marked_tools(item.get("tools"), words)
            return None if marked is item.get("tools") else item | {"tools": marked}
        if item.get("type") in ("function_call_output", "custom_tool_call_output"):
            return item | {"output": parts.marked_content(item.get("output"), words, "input_text")}
        if item.get("type", "message") not in ("message", _AGENT_MESSAGE):
            return None
        return parts.marked(message, words, "output_text" if item.get("role") == "assistant" else "input_text")

    def marked_tool(self, tool: Json, words: str) -> Json | None:
        if tool.get("type") == "namespace":  # servers that flatten one show only its members' descriptions
            members = mappings(tool.get("tools"))
            return tool | {"tools": [parts.described(members[0], words), *members[1:]]} if members else None
        return parts.described(tool, words) if tool.get("type") in ("function", "custom") else None

    def with_reply(self, message: Any, text: str | None, reasoning: str | None = None) -> Any:
        if mapping(message).get("type") != "reasoning":
            return super().with_reply(message, text)
        if reasoning is None or not reasoning_of(message):
            return message
        field, kind = ("content", "reasoning_text") if message.get("content") else ("summary", "summary_text")
        return message | {field: [{"type": kind, "text": reasoning}]}

    def refuses_signed(self, profile: Profile, *, prefix_changed: bool) -> bool:
        """Encrypted reasoning is bound to its provider, and not to the prompt before it."""
        return profile.refuses_encrypted

    def refuses_unsigned(self, profile: Profile) -> bool:
        return profile.checks_signatures

    def with_signed(self, message: Any, live: Sequence[Json] = ()) -> Any:
        if mapping(message).get("type") != "reasoning":
            return message
        return (
            {name: value for name, value in message.items() if name != "encrypted_content"}
            if reasoning_of(message)
            else None
        )

    def accepted_form(self, message: Any, profile: Profile) -> Any:
        if not profile.lacks_agent_messages or mapping(message).get("type") != _AGENT_MESSAGE:
            return message
        return self.message("user", lines_of(self.read_parts(message)))

    def offers_tools(self, message: Any) -> bool:
        return mapping(message).get("type") == "additional_tools"

    def is_hosted(self, tool: Json) -> bool:
        if tool.get("type") == "shell":
            return string(mapping(tool.get("environment")).get("type")) not in ("", "local")
        return tool.get("type", "function") not in _TOOLS_THAT_DO_NOT_ACT

    def without_hosted(self, message: Any) -> tuple[Any, list[Json]]:
        tools = mappings(message.get("tools"))
        hosted = list(filter(self.is_hosted, tools))
        return (message | {"tools": [tool for tool in tools if tool not in hosted]} if hosted else message), hosted

    def stop_storing(self, options: Json, profile: Profile, *, chains: bool) -> list[str]:
        taken = [name for name in ("conversation", "background") if options.pop(name, None)]
        if not chains and (options.get("store") or profile.stores_by_default):
            taken += ["store"] if options.get("store") else []
            options["store"] = False
        return taken

    def previous_reply(self, options: Json) -> str | None:
        return string(options.get("previous_response_id")) or None

    def continue_from(self, options: Json, reply_id: str | None) -> None:
        options.pop("previous_response_id", None)
        options.update(present(previous_response_id=reply_id))

    def stored_conversation(self, options: Json) -> str | None:
        named = options.get("conversation")
        return string(named) or string(mapping(named).get("id")) or None

    def is_stored(self, options: Json) -> bool:
        return options.get("store") is not False or self.stored_conversation(options) is not None

    def is_resent(self, role: str) -> bool:
        return role == self.system_role


def _read_tool(tool: Json) -> list[Tool | Other]:
    name, description = name_of(tool), string(tool.get("description")) or None
    match tool.get("type"):
        case "function":
            deferred = [Other("the deferred loading of tools")] if tool.get("defer_loading") else []
            return [Tool(name, description, tool.get("parameters"), flag(tool.get("strict"))), *deferred]
        case "custom":
            return free_text_tool(name, description, string(mapping(tool.get("format")).get("definition")))
        case "tool_search" if tool.get("execution") == "client":
            return [Tool("tool_search", description, tool.get("parameters"))]
    return [parts.other(tool, "tools")]


def _read_part(part: Json) -> list[Part]:
    if url := string(part.get("image_url")):
        return [Media("image", url)]
    if url := string(part.get("file_data")) or string(part.get("file_url")):
        return [Media("file", url)]
    if (text := string(part.get("encrypted_content"))) and not text.startswith(_CIPHERTEXT):
        return [Text(text)]  # Codex puts plain text there for every provider but OpenAI
    return [Text(string(part.get("refusal"))) if part.get("type") == "refusal" else parts.other(part, "content")]


def _read_output(item: Json) -> list[Part]:
    if item["type"] == "tool_search_output":
        return [Text(dumps(tool).decode()) for tool in mappings(item.get("tools"))]
    found = parts.read_content(item.get("output"), _read_part)
    if item["type"] != "shell_call_output":
        return found
    return [Text(dumps(part.value).decode()) if isinstance(part, Other) else part for part in found]


def _write_content(content: list[Part], lose: Lose) -> str | list[Json]:
    if not any(isinstance(part, Media) for part in content):
        return lines_of(content)
    written: list[Json] = []
    for part in content:
        match part:
            case Text(text):
                written.append({"type": "input_text", "text": text})
            case Media("image", url):
                written.append({"type": "input_image", "image_url": url, "detail": "auto"})
            case Media("file", url) if url.startswith("data:"):
                written.append({"type": "input_file", "filename": "file", "file_data": url})
            case Media("file", url):
                written.append({"type": "input_file", "file_url": url})
            case Media(kind):
                lose(f"{kind} content")
    return written
