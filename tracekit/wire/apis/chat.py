"""OpenAI Chat Completions, as most servers speak it."""

from typing import Any, ClassVar

from tracekit.common.jsonio import Json, dumps
from tracekit.wire import plain
from tracekit.wire.apis import parts
from tracekit.wire.apis.base import Api, Lose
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
from tracekit.wire.reply import NOTHING, Output, Reply, StreamedCall
from tracekit.wire.values import count, flag, mapping, mappings, present, string

SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "stop", "seed", "n", "min_tokens", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "cache_salt", "priority"),
)
_REASONING_KEYS = ("reasoning", "reasoning_content")


class ChatReply(Reply):
    read_plain = staticmethod(plain.chat)

    def __init__(self) -> None:
        super().__init__()
        self._finished_choices: set[int] = set()
        self._latest_calls: dict[object, StreamedCall] = {}  # by index

    def read_frame(self, frame: Json) -> Output:
        if self.response_id is None:
            self.response_id = string(frame.get("id")) or None
        output, usage = NOTHING, frame.get("usage")
        for choice in frame.get("choices") or ():
            index = choice.get("index") or 0
            if index:
                index = count(index) or 0
                self.choices = max(self.choices, index + 1)
            found = self.read_choice(choice, not index)
            if found is not NOTHING:
                output, self.choice = (found if output is NOTHING else (found[0], output[1] + found[1])), index
            if reason := choice.get("finish_reason"):
                self._finished_choices.add(index)
                if not index or reason in ("abort", "error"):
                    self.finish_reason = str(reason)
            usage = usage or choice.get("usage")
        if usage := usage or ("x_groq" in frame and frame["x_groq"].get("usage")):
            if output is not NOTHING and self.output_chunks and self.input_tokens and not self._finished_choices:
                self.take_running_count(count(usage.get("completion_tokens")))
            else:
                self.take_usage(usage)
            output = ("usage", "") if output is NOTHING else output
        if "timings" in frame:
            self._read_timings(frame["timings"] or {})
        return output

    def read_whole(self, body: Json) -> None:
        choices = [{**choice, "delta": choice.get("message")} for choice in body["choices"]]
        self.read_frame({**body, "choices": choices})

    def read_choice(self, choice: Json, keep: bool) -> Output:
        delta = choice.get("delta")
        if not delta:
            return NOTHING
        content = delta.get("content")
        if len(delta) == 1 and content and type(content) is str:
            if keep:
                self.text.append(content)
            return "text", content
        reasoning = string(delta.get("reasoning")) or string(delta.get("reasoning_content"))
        text, refusal = string(content), string(delta.get("refusal"))
        if type(content) is list:
            text = _text_parts(content)
            reasoning += "".join(_text_parts(part.get("thinking")) for part in content)
        if keep:
            for kept, added in ((self.text, text), (self.reasoning, reasoning), (self.refusal, refusal)):
                if added:
                    kept.append(added)
        calls = delta.get("tool_calls") or ([{"function": call}] if (call := delta.get("function_call")) else ())
        if calls and (called := [part for call in calls if (part := self._read_call(call, keep)) is not None]):
            return "tool", "".join([reasoning, text, *called])
        if text or refusal:
            return "text", reasoning + text + refusal
        return ("reasoning", reasoning) if reasoning else NOTHING

    def _read_call(self, call: Json, keep: bool) -> str | None:
        function = call.get("function") or call.get("custom") or {}
        call_id, name = string(call.get("id")), string(function.get("name"))
        arguments = _as_text(function.get("arguments", function.get("input")))
        if not (call_id or name or arguments):
            return None
        if keep:
            known = self._call_for(call.get("index"), call_id, name)
            known.id, known.name = known.id or call_id, known.name or name
            known.is_free_text |= bool(call.get("custom"))
            known.arguments.append(arguments)
        return name + arguments

    def _call_for(self, index: object, call_id: str, name: str) -> StreamedCall:
        """The call that a piece belongs to. Some servers give every call the index 0, or no index at all."""
        known = self._latest_calls.get(index)
        if known and call_id and known.id not in ("", call_id):
            same_id = (call for call in self.tool_calls.values() if call.id == call_id)
            known = next(same_id, None if name else known)  # a few send a new id with each piece, but no name
        elif known and name and not call_id and known.name and "".join(known.arguments).endswith("}"):
            known = None
        if known is None:
            known = self.tool_calls[len(self.tool_calls)] = StreamedCall(call_id, name)
        self._latest_calls[index] = self._latest_calls[None] = known
        return known

    def _read_timings(self, timings: Json) -> None:
        """llama.cpp's own counts, which come unasked. They fill in what the usage has not said."""
        cached, computed = count(timings.get("cache_n")), count(timings.get("prompt_n"))
        if self.finished and self.choices == 1 and cached is not None and computed:
            self.take_usage(
                {
                    "prompt_tokens": self.input_tokens or cached + computed,
                    "completion_tokens": self.output_tokens or timings.get("predicted_n"),
                    "cached_tokens": cached if self.cached_tokens is None else self.cached_tokens,
                }
            )

    @property
    def finished(self) -> bool:
        return len(self._finished_choices) >= self.choices

    def messages(self) -> list[Any]:
        calls = list(map(_sent_back, self.tool_calls.values()))
        extras = {"reasoning_content": "".join(self.reasoning), "refusal": "".join(self.refusal), "tool_calls": calls}
        content = "".join(self.text) or (None if calls else "")
        return [{"role": "assistant", "content": content, **{key: value for key, value in extras.items() if value}}]


def _sent_back(call: StreamedCall) -> Json:
    kind, field = ("custom", "input") if call.is_free_text else ("function", "arguments")
    return {"id": call.id, "type": kind, kind: {"name": call.name, field: "".join(call.arguments)}}


def _text_parts(content: Any) -> str:
    return "".join(string(part.get("text")) for part in content) if type(content) is list else string(content)


def _as_text(arguments: Any) -> str:
    return dumps(arguments).decode() if isinstance(arguments, dict) else string(arguments)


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
            return [Reasoning(_text_parts(mappings(value) or string(value)))]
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
    return ToolCall(call_id, string(function.get("name")), _as_text(function.get("arguments")))


def _write_call(call: ToolCall) -> Json:
    arguments = dumps(arguments_of(call)).decode()
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
