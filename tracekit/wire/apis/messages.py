"""Anthropic Messages. Its `system` field is kept as a first message with that role."""

from collections.abc import Sequence
from typing import Any, ClassVar

from tracekit.common.jsonio import Json, dumps
from tracekit.wire.apis import parts
from tracekit.wire.apis.base import Encoded, Lose, SystemFieldApi
from tracekit.wire.apis.messages_reply import MessagesReply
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
)
from tracekit.wire.profiles import Profile
from tracekit.wire.values import flag, mapping, mappings, present, string

# Claude Code opens `system` with a block that changes from call to call. Servers drop it only if it starts so.
_BILLING = "x-anthropic-billing-header"
_THINKING = ("thinking", "redacted_thinking")
_TOOLS_THAT_DO_NOT_ACT = ("custom", "bash_", "text_editor_", "computer_", "browser_", "memory_", "tool_search_")
_BETAS = {
    "context_management": "context-management-2025-06-27",
    "mcp_servers": "mcp-client-2025-11-20",
    "output_format": "structured-outputs-2025-11-13",
}


class Messages(SystemFieldApi):
    name = "messages"
    path = "/v1/messages"
    reply = MessagesReply
    needs_length = True
    system_field = system_role = "system"
    sampling_names: ClassVar = {"stop": "stop_sequences"} | {
        name: name for name in ("temperature", "top_p", "top_k", "cache_salt", "chat_template_kwargs")
    }
    acting_options = ("mcp_servers", "container")

    def likeness(self, body: Json) -> int:
        if "messages" not in body:
            return 0
        contents = [message.get("content") for message in mappings(body["messages"])]
        blocks = (block for content in contents if type(content) is list for block in mappings(content))
        is_surely = (
            "system" in body
            or "anthropic_version" in body
            or any("input_schema" in tool for tool in mappings(body.get("tools")))
            or any(block.get("type") in ("tool_use", "tool_result") or "source" in block for block in blocks)
        )
        return 3 if is_surely else 1

    def headers(self, options: Json) -> dict[str, str]:
        betas = ",".join(beta for field, beta in _BETAS.items() if options.get(field))
        return {"anthropic-version": "2023-06-01"} | ({"anthropic-beta": betas} if betas else {})

    def message(self, role: str, text: str) -> Any:
        return {"role": role, "content": [{"type": "text", "text": text}]}

    def mark_for_caching(self, messages: list[Encoded]) -> None:
        for at in {0, len(messages) - 1}:
            role, message = messages[at]
            if message.endswith(b"}]}"):
                messages[at] = role, message.removesuffix(b"}]}") + b',"cache_control":{"type":"ephemeral"}}]}'

    def read_parts(self, message: Any) -> list[Part]:
        content = message.get("content") if type(message) is dict else message
        if type(content) is list and self.role(message) == "system":
            content = [block for block in content if not _is_billing(block)]
        return parts.read_content(content, _read_block)

    def write(self, message: Message, lose: Lose) -> list[Any]:
        results_first = sorted(message.parts, key=lambda part: not isinstance(part, ToolResult))
        blocks = _write_blocks(results_first, lose)
        return [{"role": message.role, "content": blocks}] if blocks else []

    def read_tools(self, tools: Any) -> list[Tool | Other]:
        found: list[Tool | Other] = []
        for tool in mappings(tools):
            if "input_schema" not in tool:
                found.append(parts.other(tool, "tools"))
                continue
            description = string(tool.get("description")) or None
            found.append(Tool(string(tool.get("name")), description, tool["input_schema"], flag(tool.get("strict"))))
            if tool.get("defer_loading"):
                found.append(Other("the deferred loading of tools"))
        return found

    def write_tools(self, tools: list[Tool]) -> Any:
        return [
            present(
                name=tool.name,
                description=tool.description,
                input_schema=tool.parameters or {"type": "object"},
                strict=tool.strict,
            )
            for tool in tools
        ]

    def output_format(self, options: Json) -> OutputFormat | None:
        asked = mapping(mapping(options.get("output_config")).get("format") or options.get("output_format"))
        return OutputFormat(mapping(asked.get("schema")) or None) if asked else None

    def read_settings(self, options: Json) -> Settings:
        settings = super().read_settings(options)
        settings.output_format = self.output_format(options)
        options.pop("output_format", None)
        settings.reasoning_effort = string(mapping(options.pop("output_config", None)).get("effort")) or None
        choice = mapping(options.pop("tool_choice", None))
        match choice.get("type"):
            case "auto" | "none":
                settings.tool_choice = choice["type"]
            case "any":
                settings.tool_choice = "required"
            case "tool":
                settings.required_tool = string(choice.get("name"))
        if choice.get("disable_parallel_tool_use"):
            settings.parallel_tool_calls = False
        return settings

    def write_settings(self, settings: Settings, lose: Lose) -> Json:
        options = super().write_settings(settings, lose)
        if isinstance(options.get("stop_sequences"), str):
            options["stop_sequences"] = [options["stop_sequences"]]
        kind = (
            "tool" if settings.required_tool else "any" if settings.tool_choice == "required" else settings.tool_choice
        )
        if settings.parallel_tool_calls is False and kind != "none":
            options["tool_choice"] = present(
                type=kind or "auto", name=settings.required_tool, disable_parallel_tool_use=True
            )
        elif kind:
            options["tool_choice"] = present(type=kind, name=settings.required_tool)
        config: Json = {}
        if settings.output_format:
            config["format"] = {"type": "json_schema", "schema": settings.output_format.schema or {"type": "object"}}
        if settings.reasoning_effort in ("low", "medium", "high"):
            config["effort"] = settings.reasoning_effort
        elif settings.reasoning_effort:
            lose("the reasoning effort")
        return options | present(output_config=config or None)

    def with_mark(self, message: Any, words: str) -> Any:
        blocks = mapping(message).get("content")
        if not isinstance(blocks, list):
            return parts.marked(message, words)
        for at, block in enumerate(map(mapping, blocks)):
            if block.get("type") == "tool_result":  # nothing may come before one
                result = block | {"content": parts.marked_content(block.get("content"), words)}
                return {**message, "content": [*blocks[:at], result, *blocks[at + 1 :]]}
            if not (_is_billing(block) or block.get("type") in _THINKING):
                return {**message, "content": [*blocks[:at], *parts.marked_content(blocks[at:], words)]}
        return None

    def marked_tool(self, tool: Json, words: str) -> Json | None:
        return parts.described(tool, words) if "input_schema" in tool else None

    def with_reply(self, message: Any, text: str | None, reasoning: str | None = None) -> Any:
        message = super().with_reply(message, text)
        if reasoning is None or not isinstance(mapping(message).get("content"), list):
            return message
        blocks = []
        for block in message["content"]:
            if mapping(block).get("type") != "thinking":
                blocks.append(block)
            elif reasoning:
                blocks.append(block | {"thinking": reasoning})
                reasoning = ""
        return {**message, "content": blocks}

    def refuses_signed(self, profile: Profile, *, prefix_changed: bool) -> bool:
        return profile.checks_signatures and prefix_changed

    def refuses_unsigned(self, profile: Profile) -> bool:
        return profile.checks_signatures

    def with_signed(self, message: Any, live: Sequence[Json] = ()) -> Any:
        blocks = mapping(message).get("content")
        if not isinstance(blocks, list):
            return message
        kept = [*live, *(block for block in blocks if mapping(block).get("type") not in _THINKING)]
        return {**message, "content": kept} if kept else None

    def is_hosted(self, tool: Json) -> bool:
        return not (string(tool.get("type")) or "custom").startswith(_TOOLS_THAT_DO_NOT_ACT)


def _is_billing(block: Any) -> bool:
    return parts.is_text(block) and block["text"].startswith(_BILLING)


def _read_block(block: Json) -> list[Part]:
    source = mapping(block.get("source"))
    match block.get("type"):
        case "tool_use":
            return [
                ToolCall(string(block.get("id")), string(block.get("name")), dumps(block.get("input") or {}).decode())
            ]
        case "tool_result":
            return [
                ToolResult(string(block.get("tool_use_id")), parts.read_content(block.get("content"), _read_result))
            ]
        case "thinking" | "redacted_thinking":
            return [Reasoning(string(block.get("thinking")), bool(block.get("signature") or block.get("data")))]
        case "document" if source.get("type") == "text":
            return [Text(string(source.get("data")))]
        case "image" | "document" if source.get("type") in ("base64", "url"):
            url = string(source.get("url")) or f"data:{source.get('media_type')};base64,{source.get('data')}"
            return [Media("image" if block["type"] == "image" else "file", url)]
        case "search_result":
            return [Text(parts.text_of(block))]
    return [parts.other(block, "blocks")]


def _read_result(block: Json) -> list[Part]:
    return [parts.other(block, "blocks")] if block.get("type") == "tool_result" else _read_block(block)


def _write_blocks(content: list[Part], lose: Lose) -> list[Json]:
    blocks: list[Json] = []
    for part in content:
        match part:
            case Text(text) if text:
                blocks.append({"type": "text", "text": text})
            case Reasoning(text):
                blocks.append({"type": "thinking", "thinking": text, "signature": ""})
            case ToolCall(call_id, name):
                blocks.append({"type": "tool_use", "id": call_id, "name": name, "input": arguments_of(part)})
            case ToolResult(call_id, result):
                blocks.append({"type": "tool_result", "tool_use_id": call_id, "content": _write_blocks(result, lose)})
            case Media("image" | "file" as kind, url):
                blocks.append({"type": "image" if kind == "image" else "document", "source": _source(url)})
            case Media(kind):
                lose(f"{kind} content")
    return blocks


def _source(url: str) -> Json:
    media_type, is_inline, data = url.removeprefix("data:").partition(";base64,")
    return {"type": "base64", "media_type": media_type, "data": data} if is_inline else {"type": "url", "url": url}
