"""Anthropic Messages. Its `system` field is kept as a first message with that role."""

from contextlib import suppress
from typing import Any

from tracekit.common.jsonio import Json, dumps, loads
from tracekit.wire import plain
from tracekit.wire.apis.base import Message, SystemFieldApi
from tracekit.wire.profiles import Profile
from tracekit.wire.reply import DONE, NOTHING, Output, Reply, ToolCall, count, string

_PROMPT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class MessagesReply(Reply):
    read_plain = staticmethod(plain.messages)

    def __init__(self) -> None:
        super().__init__()
        self._usage: dict[str, int] = {}
        self._signature = ""

    def read_frame(self, frame: Json) -> Output:
        match frame.get("type"):
            case "content_block_delta":
                return self._read_block(frame["delta"], frame.get("index"))
            case "content_block_start":
                return self._read_block(frame["content_block"], frame.get("index"))
            case "message_start":
                self.response_id = string(frame["message"].get("id")) or None
                # The output count here is provisional: a cut stream must not report it.
                self._read_usage({**(frame["message"].get("usage") or {}), "output_tokens": None})
            case "message_delta":
                self.finish_reason = string((frame.get("delta") or {}).get("stop_reason")) or self.finish_reason
                self._read_usage(frame.get("usage") or {})
                return "usage", ""
            case "message_stop":
                self.done = True
                return DONE
        return NOTHING

    def read_whole(self, body: Json) -> None:
        for index, block in enumerate(body["content"]):
            self._read_block(block, index)
        self.response_id = string(body.get("id")) or None
        self.finish_reason = string(body.get("stop_reason")) or None
        self._read_usage(body.get("usage") or {})

    def _read_block(self, block: Json, index: object) -> Output:
        if text := string(block.get("text")):
            self.text.append(text)
            return "text", text
        self._signature += string(block.get("signature"))
        if thinking := string(block.get("thinking")):
            self.reasoning.append(thinking)
            return "reasoning", thinking
        if string(block.get("type")).endswith("tool_use"):
            given = [dumps(block["input"]).decode()] if block.get("input") else []
            call = self.tool_calls[index] = ToolCall(string(block.get("id")), string(block.get("name")), given)
            return "tool", call.name
        if fragment := string(block.get("partial_json")):
            self.tool_calls.setdefault(index, ToolCall("", "")).arguments.append(fragment)
            return "tool", fragment
        return NOTHING

    def _read_usage(self, usage: Json) -> None:
        known = self._usage
        known.update({name: value for name, value in usage.items() if count(value) is not None})
        prompt = sum(known.get(name, 0) for name in _PROMPT_COUNTS)  # input_tokens alone leaves out the cache
        self.set_usage(prompt, known.get("output_tokens"), known.get("cache_read_input_tokens"))

    @property
    def finished(self) -> bool:
        return self.done or self.finish_reason is not None

    def messages(self) -> list[Any]:
        blocks: list[Json] = []
        if self.reasoning:
            blocks.append({"type": "thinking", "thinking": "".join(self.reasoning), "signature": self._signature})
        if self.text:
            blocks.append({"type": "text", "text": "".join(self.text)})
        for call in self.tool_calls.values():
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
            with suppress(ValueError):
                blocks[-1]["input"] = loads("".join(call.arguments))
        return [{"role": "assistant", "content": blocks}]


class Messages(SystemFieldApi):
    name = "messages"
    path = "/v1/messages"
    reply = MessagesReply
    needs_length = True
    system_field = system_role = "system"

    def message(self, role: str, text: str) -> Any:
        return {"role": role, "content": [{"type": "text", "text": text}]}

    def mark_for_caching(self, messages: list[Message]) -> None:
        for at in {0, len(messages) - 1}:
            role, message = messages[at]
            messages[at] = role, message.removesuffix(b"}]}") + b',"cache_control":{"type":"ephemeral"}}]}'

    def set_length(self, options: Json, tokens: int, profile: Profile) -> None:
        thinking = options.get("thinking")
        budget = count(thinking.get("budget_tokens")) if isinstance(thinking, dict) else None
        options["max_tokens"] = max(tokens, (budget or 0) + 1)  # a limit within the thinking budget is refused
