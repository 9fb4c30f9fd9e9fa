"""The replies of OpenAI Chat Completions and Completions."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.json import Decoder

from tracekit.common.jsonio import Json, dumps
from tracekit.wire.plain import PlainFrame, PlainRun
from tracekit.wire.reply import NOTHING, Output, Reply, StreamedCall
from tracekit.wire.values import count, string


class _Usage(Struct, gc=False):
    completion_tokens: Annotated[int, Meta(gt=0, lt=1 << 40)]


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: None = None
    tool_calls: None = None
    function_call: None = None


class _Choice(Struct, kw_only=True, gc=False):
    index: Literal[0] = 0
    finish_reason: None = None


class _ChatChoice(_Choice):
    delta: _Delta


class _TextChoice(_Choice):
    text: str


class _OpenAiFrame(PlainFrame, kw_only=True):
    usage: _Usage | None = None
    x_groq: None = None
    timings: None = None


class _ChatFrame(_OpenAiFrame):
    choices: tuple[_ChatChoice]


class _CompletionsFrame(_OpenAiFrame):
    choices: tuple[_TextChoice]


_chat, _completions = Decoder(_ChatFrame).decode, Decoder(_CompletionsFrame).decode


def _plain_chat(payloads: list[bytes]) -> PlainRun:
    frames = list(map(_chat, payloads))
    deltas = [frame.choices[0].delta for frame in frames]
    texts = [delta.content or "" for delta in deltas]
    thoughts = [delta.reasoning or delta.reasoning_content or "" for delta in deltas]
    totals = [frame.usage.completion_tokens for frame in frames if frame.usage]
    if any(texts) and any(thoughts):
        raise ValueError("the run has two kinds of output")
    return PlainRun("text", texts, totals) if any(texts) else PlainRun("reasoning", thoughts, totals)


def _plain_completions(payloads: list[bytes]) -> PlainRun:
    frames = list(map(_completions, payloads))
    totals = [frame.usage.completion_tokens for frame in frames if frame.usage]
    return PlainRun("text", [frame.choices[0].text for frame in frames], totals)


class ChatReply(Reply):
    read_plain = staticmethod(_plain_chat)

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
            text = joined_text(content)
            reasoning += "".join(joined_text(part.get("thinking")) for part in content)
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
        arguments = arguments_text(function.get("arguments", function.get("input")))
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


class CompletionsReply(ChatReply):
    read_plain = staticmethod(_plain_completions)

    def read_choice(self, choice: Json, keep: bool) -> Output:
        text = string(choice.get("text"))
        if text and keep:
            self.text.append(text)
        return ("text", text) if text else NOTHING

    def messages(self) -> list[Any]:
        return ["".join(self.text)]


def _sent_back(call: StreamedCall) -> Json:
    kind, field = ("custom", "input") if call.is_free_text else ("function", "arguments")
    return {"id": call.id, "type": kind, kind: {"name": call.name, field: "".join(call.arguments)}}


def joined_text(content: Any) -> str:
    return "".join(string(part.get("text")) for part in content) if type(content) is list else string(content)


def arguments_text(arguments: Any) -> str:
    return dumps(arguments).decode() if isinstance(arguments, dict) else string(arguments)
