"""OpenAI Chat Completions, as most servers speak it."""

from typing import Any, ClassVar

from tracekit.common.jsonio import Json, dumps
from tracekit.wire.apis import parts
from tracekit.wire.apis.base import Api, Lose
from tracekit.wire.apis.chat_reply import ChatReply, arguments_text, joined_text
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
    ToolResult,
    arguments_of,
    free_text_call,
    free_text_tool,
    lines_of,
)
from tracekit.wire.profiles import Profile
from tracekit.wire.values import flag, mapping, mappings, present, string

SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "stop", "seed", "n", "min_tokens", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "cache_salt", "priority"),
)
_REASONING_KEYS = ("reasoning", "reasoning_content")


class Chat(Api):
    name = "chat"
    path = "/v1/chat/completions"
    reply = ChatReply
    length_fields = ("max_completion_tokens", "max_tokens")
    usage_is_optional = True
    sampling_names: ClassVar = {name: name for name in (*SAMPLING, "prompt_cache_key", "chat_template_kwargs")}
    # Web search at OpenAI, xAI and OpenRouter, and Azure's search of a customer's data.
    acting_options = ("web_search_options", "search_parameters", "plugins", "data_sources", "mcp_servers")

    def likeness(self, body: Json) -> int:
        return 2 * ("messages" in body)

    def length_field(self, profile: Profile) -> str:
        return profile.length_field

    def read_parts(self, message: Any) -> list[Part]:
        if type(message) is not dict:
            return parts.read_content(message, _read_part)
        found = parts.read_content(message.get("content"), _read_part)
        if message.get("role") in ("tool", "function"):
            return [ToolResult(string(message.get("tool_call_id")), found)]
        if len(message) == 2 and "content" in message:  # nearly all
            return found
        if reasoning := string(message.get("reasoning")) or string(message.get("reasoning_content")):
            found.insert(0, Reasoning(reasoning))
        if refusal := string(message.get("refusal")):
            found.append(Text(refusal))
        found += map(_read_call, mappings(message.get("tool_calls")))
        if call := mapping(message.get("function_call")):
            found.append(_read_call({"function": call}))
        return found

    def write(self, message: Message, lose: Lose) -> list[Any]:
        if message.role == "assistant":
            calls = [_write_call(part) for part in message.parts if isinstance(part, ToolCall)]
            extras = present(reasoning_content=message.reasoning or None, tool_calls=calls or None)
            return [{"role": "assistant", "content": lines_of(message.parts), **extras}]
        written: list[Json] = []
        rest: list[Part] = []
        for part in message.parts:
            if isinstance(part, ToolResult):
                written.append({"role": "tool", "tool_call_id": part.call_id, "content": lines_of(part.parts)})
                rest += (inner for inner in part.parts if isinstance(inner, Media))  # a tool's message is only text
            else:
                rest.append(part)
        if any(isinstance(part, Media) for part in rest):
            written.append({"role": message.role, "content": list(filter(None, map(_write_part, rest)))})
        elif (text := lines_of(rest)) or not written:
            written.append({"role": message.role, "content": text})
        return written

    def read_tools(self, tools: Any) -> list[Tool | Other]:
        found: list[Tool | Other] = []
        for tool in mappings(tools):
            inner = mapping(tool.get("function")) or mapping(tool.get("custom"))
            name, description = string(inner.get("name")), string(inner.get("description")) or None
            if not name:
                found.append(parts.other(tool, "tools"))
            elif tool.get("custom"):
                grammar = mapping(mapping(inner.get("format")).get("grammar"))
                found += free_text_tool(name, description, string(grammar.get("definition")))
            else:
                found.append(Tool(name, description, inner.get("parameters"), flag(inner.get("strict"))))
        return found

    def write_tools(self, tools: list[Tool]) -> Any:
        return [{"type": "function", "function": write_function(tool)} for tool in tools]

    def output_format(self, options: Json) -> OutputFormat | None:
        asked = mapping(options.get("response_format"))
        return read_format(asked | mapping(asked.get("json_schema")))

    def read_settings(self, options: Json) -> Settings:
        settings = super().read_settings(options)
        settings.output_format = self.output_format(options)
        options.pop("response_format", None)
        settings.reasoning_effort = string(options.pop("reasoning_effort", None)) or None
        settings.parallel_tool_calls = flag(options.pop("parallel_tool_calls", None))
        choice = mapping(options.get("tool_choice"))
        if name := string(mapping(choice.get("function") or choice.get("custom")).get("name")):
            settings.required_tool = name
            del options["tool_choice"]
        elif options.get("tool_choice") in ("auto", "none", "required"):
            settings.tool_choice = options.pop("tool_choice")
        return settings

    def write_settings(self, settings: Settings, lose: Lose) -> Json:
        named = settings.required_tool and {"type": "function", "function": {"name": settings.required_tool}}
        wanted, response_format = settings.output_format, None
        if wanted and wanted.schema is None:
            response_format = present(type="json_object")
        elif wanted:
            schema = present(name=wanted.name, schema=wanted.schema, strict=wanted.strict)
            response_format = present(type="json_schema", json_schema=schema)
        return super().write_settings(settings, lose) | present(
            tool_choice=named or settings.tool_choice,
            parallel_tool_calls=settings.parallel_tool_calls,
            response_format=response_format,
            reasoning_effort=settings.reasoning_effort,
        )

    def marked_tool(self, tool: Json, words: str) -> Json | None:
        kind = next((kind for kind in ("function", "custom") if mapping(tool.get(kind))), None)
        return None if kind is None else {**tool, kind: parts.described(tool[kind], words)}

    def with_reply(self, message: Any, text: str | None, reasoning: str | None = None) -> Any:
        message = super().with_reply(message, text)
        if reasoning is None or type(message) is not dict:
            return message
        return message | {key: reasoning for key in _REASONING_KEYS if message.get(key)}

    def is_hosted(self, tool: Json) -> bool:
        """Gateways take other APIs' tools here. Those that are not functions are theirs to run."""
        return tool.get("type") not in ("function", "custom", None)


def write_function(tool: Tool) -> Json:
    return present(name=tool.name, description=tool.description, parameters=tool.parameters, strict=tool.strict)


def read_format(asked: Json) -> OutputFormat | None:
    if asked.get("type") in (None, "text"):
        return None
    return OutputFormat(
        mapping(asked.get("schema")) or None, string(asked.get("name")) or "reply", flag(asked.get("strict"))
    )


def _read_part(part: Json) -> list[Part]:
    kind = string(part.get("type"))
    value = part.get(kind)
    inner, url = mapping(value), string(value) or string(mapping(value).get("url"))
    match kind:
        case "image_url" if url:
            return [Media("image", url)]
        case "audio_url" if url:
            return [Media("audio", url)]
        case "video_url" if url:
            return [Media("video", url)]
        case "input_audio":
            return [Media("audio", f"data:audio/{inner.get('format')};base64,{inner.get('data')}")]
        case "file" if string(inner.get("file_data")):
            return [Media("file", inner["file_data"])]
        case "refusal":
            return [Text(string(value))]
        case "thinking":  # Mistral's
            return [Reasoning(joined_text(mappings(value) or string(value)))]
    return [parts.other(part, "content")]


def _write_part(part: Part) -> Json | None:
    if isinstance(part, Text) and part.text:
        return {"type": "text", "text": part.text}
    if not isinstance(part, Media):
        return None
    if part.kind == "file":
        return {"type": "file", "file": {"filename": "file", "file_data": part.url}}
    return {"type": f"{part.kind}_url", f"{part.kind}_url": {"url": part.url}}


def _read_call(call: Json) -> ToolCall:
    call_id = string(call.get("id"))
    if custom := mapping(call.get("custom")):
        return free_text_call(call_id, string(custom.get("name")), string(custom.get("input")))
    function = mapping(call.get("function")) or call
    return ToolCall(call_id, string(function.get("name")), arguments_text(function.get("arguments")))


def _write_call(call: ToolCall) -> Json:
    arguments = dumps(arguments_of(call)).decode()
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
