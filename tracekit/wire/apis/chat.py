"""OpenAI Chat Completions, as most servers speak it."""

from typing import Any

from tracekit.common.jsonio import Json, dumps
from tracekit.wire import plain
from tracekit.wire.apis.base import Api
from tracekit.wire.profiles import Profile
from tracekit.wire.reply import NOTHING, Output, Reply, ToolCall, count, string


class ChatReply(Reply):
    read_plain = staticmethod(plain.chat)

    def __init__(self) -> None:
        super().__init__()
        self._finished_choices: set[int] = set()

    def read_frame(self, frame: Json) -> Output:
        if self.response_id is None:
            self.response_id = string(frame.get("id")) or None
        output = NOTHING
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
        if usage := frame.get("usage") or ("x_groq" in frame and frame["x_groq"].get("usage")):
            self._read_usage(usage)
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
        function = call.get("function") or {}
        call_id, name, arguments = string(call.get("id")), string(function.get("name")), function.get("arguments")
        arguments = dumps(arguments).decode() if isinstance(arguments, dict) else string(arguments)
        if not (call_id or name or arguments):
            return None
        if keep:
            # Without an index, an id opens a call and a bare fragment continues the latest.
            key = call["index"] if call.get("index") is not None else call_id or next(reversed(self.tool_calls), 0)
            known = self.tool_calls.setdefault(key, ToolCall(call_id, name))
            known.id, known.name = known.id or call_id, known.name or name
            known.arguments.append(arguments)
        return name + arguments

    def _read_usage(self, usage: Json) -> None:
        prompt, output = usage.get("prompt_tokens_details") or {}, usage.get("completion_tokens_details") or {}
        self.set_usage(
            usage.get("prompt_tokens"),
            usage.get("completion_tokens"),
            prompt.get("cached_tokens", usage.get("prompt_cache_hit_tokens")),
            output.get("reasoning_tokens", usage.get("reasoning_tokens")),
        )

    def _read_timings(self, timings: Json) -> None:
        """llama.cpp's own counts, which come unasked. They fill in what the usage has not said."""
        cached, computed = count(timings.get("cache_n")), count(timings.get("prompt_n"))
        if self.cached_tokens is None:
            self.cached_tokens = cached
        if self.finished and self.choices == 1 and self.input_tokens is None and cached is not None and computed:
            self.set_usage(cached + computed, timings.get("predicted_n"))

    @property
    def finished(self) -> bool:
        return len(self._finished_choices) >= self.choices

    def messages(self) -> list[Any]:
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": "".join(call.arguments)}}
            for call in self.tool_calls.values()
        ]
        extras = {"reasoning_content": "".join(self.reasoning), "refusal": "".join(self.refusal), "tool_calls": calls}
        content = "".join(self.text) or (None if calls else "")
        return [{"role": "assistant", "content": content, **{key: value for key, value in extras.items() if value}}]


def _text_parts(parts: Any) -> str:
    return "".join(string(part.get("text")) for part in parts) if type(parts) is list else string(parts)


def ask_for_usage(options: Json, stream: bool, profile: Profile) -> None:
    options["stream"] = stream
    options.pop("stream_options", None)
    if stream and profile.usage:
        running = {"continuous_usage_stats": True} if profile.running_usage else {}
        options["stream_options"] = {"include_usage": True, **running}


class Chat(Api):
    name = "chat"
    path = "/v1/chat/completions"
    reply = ChatReply
    length_fields = ("max_completion_tokens", "max_tokens")

    def set_length(self, options: Json, tokens: int, profile: Profile) -> None:
        for name in self.length_fields:
            options.pop(name, None)
        options[profile.length_field] = tokens

    def set_stream(self, options: Json, stream: bool, profile: Profile) -> None:
        ask_for_usage(options, stream, profile)
