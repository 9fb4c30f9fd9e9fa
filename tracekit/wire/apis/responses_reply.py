"""The replies of OpenAI Responses."""

from typing import Any, Literal

from msgspec.json import Decoder

from tracekit.common.jsonio import Json
from tracekit.wire.apis import parts
from tracekit.wire.plain import PlainFrame, PlainRun
from tracekit.wire.reply import DONE, NOTHING, Output, Reply, StreamedCall
from tracekit.wire.values import mapping, mappings, string

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


class _ResponsesFrame(PlainFrame):
    type: Literal["response.output_text.delta"]
    delta: str


_decode = Decoder(_ResponsesFrame).decode


def _plain(payloads: list[bytes]) -> PlainRun:
    return PlainRun("text", [frame.delta for frame in map(_decode, payloads)], [])


class ResponsesReply(Reply):
    read_plain = staticmethod(_plain)
    ends_with_done = False

    def __init__(self) -> None:
        super().__init__()
        self._items: list[Json] = []
        self._status = ""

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
                self.reasoning_is_summary = "summary" in kind
                return "reasoning", delta
            if kind in ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta"):
                key = frame.get("output_index", next(reversed(self.tool_calls), None))
                self.tool_calls.setdefault(key, StreamedCall("", "")).arguments.append(delta)
                return "tool", delta
        elif kind == "response.output_item.added" and _is_call(frame["item"]):
            return "tool", self._open_call(frame["item"], frame.get("output_index", len(self.tool_calls))).name
        elif kind == "response.output_item.done":
            return self._close_item(dict(frame["item"]), frame.get("output_index"))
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
        if body.get("object") == "response.compaction":  # its output repeats the user's messages
            summaries = [item for item in mappings(body.get("output")) if "role" not in item]
            body = {"status": "completed", **body, "output": summaries}
        self._read_ending(body)
        for index, item in enumerate(self._items):
            if _is_call(item):
                self._open_call(item, index)
            elif item.get("type") != "reasoning":
                self.text.append(parts.text_of(item))
            elif reasoning := reasoning_of(item):
                self.reasoning.append(reasoning)
                self.reasoning_is_summary = not item.get("content")

    def _open_call(self, item: Json, key: object) -> StreamedCall:
        arguments = [string(item.get("arguments")) or string(item.get("input"))]
        is_free_text = item["type"] == "custom_tool_call"
        call = self.tool_calls[key] = StreamedCall(string(item.get("call_id")), name_of(item), arguments, is_free_text)
        return call

    def _close_item(self, item: Json, key: object) -> Output:
        """Codex's backend gives the items only here. A call may come whole, with no delta before it."""
        self._items.append(item)
        if not _is_call(item):
            return NOTHING
        same_id = (at for at, call in self.tool_calls.items() if call.id == item.get("call_id"))
        key = key if key in self.tool_calls else next(same_id, len(self.tool_calls) if key is None else key)
        was_streamed = key in self.tool_calls and any(self.tool_calls[key].arguments)
        arguments = "" if was_streamed else self._open_call(item, key).arguments[0]
        return ("tool", arguments) if arguments else NOTHING

    def _read_ending(self, response: Json) -> None:
        self.response_id = string(response.get("id")) or self.response_id
        self.error = response.get("error") or self.error
        self._status = string(response.get("status"))
        if not self.is_queued:
            self.finish_reason = (
                string(mapping(response.get("incomplete_details")).get("reason")) or self._status or None
            )
        self._items = mappings(response.get("output")) or self._items
        self.signed = [item for item in self._items if item.get("encrypted_content")]
        self.take_usage(response.get("usage"))

    @property
    def is_queued(self) -> bool:
        return self._status in ("queued", "in_progress")

    def messages(self) -> list[Any]:
        items = list(self._items)
        if (
            self.text
            and not any(item.get("role") or item.get("type") == "message" for item in items)
            and any(self.text)
        ):
            items.append({"role": "assistant", "content": "".join(self.text)})
        return items or [{"role": "assistant", "content": ""}]


def _is_call(item: Json) -> bool:
    return item.get("type") in ("function_call", "custom_tool_call")


def name_of(tool: Json) -> str:
    """A tool's or a call's name, with its namespace as vLLM writes it."""
    return "__".join(filter(None, [string(tool.get("namespace")), string(tool.get("name"))]))


def reasoning_of(item: Json) -> str:
    return "".join(string(part.get("text")) for part in mappings(item.get("content") or item.get("summary")))
