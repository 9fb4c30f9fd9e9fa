"""OpenAI Responses. Its `instructions` are kept as a first message with the role `instructions`."""

from typing import Any

from tracekit.common.jsonio import Json
from tracekit.wire import plain
from tracekit.wire.apis.base import Message, Parts, SystemFieldApi, text_of
from tracekit.wire.profiles import Profile
from tracekit.wire.reply import DONE, NOTHING, Output, Reply, ToolCall, string

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesReply(Reply):
    read_plain = staticmethod(plain.responses)

    def __init__(self) -> None:
        super().__init__()
        self._items: list[Json] = []

    def read_frame(self, frame: Json) -> Output:
        kind, delta = frame.get("type"), string(frame.get("delta"))
        if delta:
            if kind == "response.output_text.delta":
                self.text.append(delta)
                return "text", delta
            if kind == "response.refusal.delta":
                self.refusal.append(delta)
                return "text", delta
            if kind in ("response.reasoning_text.delta", "response.reasoning_summary_text.delta"):
                self.reasoning.append(delta)
                return "reasoning", delta
            if kind in ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta"):
                key = frame.get("output_index", next(reversed(self.tool_calls), None))
                self.tool_calls.setdefault(key, ToolCall("", "")).arguments.append(delta)
                return "tool", delta
        elif kind == "response.output_item.added" and _is_call(frame["item"]):
            return "tool", self._open_call(frame["item"], frame.get("output_index", len(self.tool_calls))).name
        elif kind == "response.created":
            self.response_id = string(frame["response"].get("id")) or None
        elif kind == "error":
            self.error = frame
            return "error", ""
        elif kind in _ENDINGS:
            self.done = True
            self._read_ending({"status": kind.removeprefix("response."), **(frame.get("response") or {})})
            return DONE
        return NOTHING

    def read_whole(self, body: Json) -> None:
        self._read_ending(body)
        for index, item in enumerate(self._items):
            if _is_call(item):
                self._open_call(item, index)
            elif item.get("type") != "reasoning":
                self.text.append(text_of(item))
            elif parts := item.get("content") or item.get("summary"):
                self.reasoning += [string(part.get("text")) for part in parts]

    def _open_call(self, item: Json, key: object) -> ToolCall:
        call = ToolCall(string(item.get("call_id")), string(item.get("name")), [string(item.get("arguments"))])
        self.tool_calls[key] = call
        return call

    def _read_ending(self, response: Json) -> None:
        self.response_id = string(response.get("id")) or self.response_id
        self.error = response.get("error") or self.error
        if (status := response.get("status")) not in ("queued", "in_progress"):
            self.finish_reason = string((response.get("incomplete_details") or {}).get("reason") or status) or None
        self._items = [item for item in response.get("output") or () if isinstance(item, dict)]
        usage = response.get("usage") or {}
        self.set_usage(
            usage.get("input_tokens"),
            usage.get("output_tokens"),
            (usage.get("input_tokens_details") or {}).get("cached_tokens"),
            (usage.get("output_tokens_details") or {}).get("reasoning_tokens"),
        )

    def messages(self) -> list[Any]:
        return self._items or [{"role": "assistant", "content": "".join(self.text)}]


def _is_call(item: Json) -> bool:
    return item.get("type") in ("function_call", "custom_tool_call")


class Responses(SystemFieldApi):
    name = "responses"
    path = "/v1/responses"
    reply = ResponsesReply
    messages_field = "input"
    length_fields = ("max_output_tokens",)
    system_field = system_role = "instructions"

    def split(self, body: Json) -> Parts:
        return super().split({**body, "input": [body["input"]]} if isinstance(body.get("input"), str) else body)

    def write_messages(self, messages: list[Message]) -> list[bytes]:
        # An input that was one bare string goes out as one again. Among other items, it is a user's message.
        *leading, (_, last) = messages or [("", b"")]
        if last.startswith(b'"') and all(role == self.system_role for role, _ in leading):
            return [*super().write_messages(leading)[:-2], b'"input":', last]
        wrap = b'{"role":"user","content":%b}'
        return super().write_messages([(role, wrap % item if item[:1] == b'"' else item) for role, item in messages])

    def role(self, message: Any) -> str:
        if not isinstance(message, dict) or "role" in message:
            return super().role(message)
        return "tool" if string(message.get("type")).endswith("_output") else "assistant"

    def message(self, role: str, text: str) -> Any:
        if role == "assistant":
            return {"type": "message", "role": role, "content": [{"type": "output_text", "text": text}]}
        return super().message(role, text)

    def set_length(self, options: Json, tokens: int, profile: Profile) -> None:
        if profile.name in ("openai", "azure"):
            tokens = max(tokens, 16)  # the least that they accept
        options["max_output_tokens"] = tokens + 2 if profile.name == "sglang" else tokens  # it stops 2 short
