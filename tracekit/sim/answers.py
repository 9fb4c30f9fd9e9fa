"""The server's side of each API: what a body asks for, and the frames of the answer."""

import time
import uuid
from typing import Any, ClassVar

from tracekit.common.jsonio import Json, dumps
from tracekit.sim.model import ASSISTANT, RefusedError, generate, plain, templated
from tracekit.wire.apis.base import Api
from tracekit.wire.reply import count, string

MODEL = "simulated"
_MAX_CHOICES = 128


def error_body(message: str, status: int) -> Json:
    """One shape that the OpenAI and the Anthropic clients both read."""
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "api_error"
    return {"type": "error", "error": {"message": message, "type": kind, "code": status}}


class Answer:
    id_prefix: ClassVar[str]
    default_limit: ClassVar[int | None] = None
    reasons: ClassVar[tuple[str, str]] = ("stop", "length")
    last_line: ClassVar[bytes] = b"data: [DONE]\n\n"

    def __init__(self, api: Api, body: Json, history: bytes, context_tokens: int) -> None:
        """`history` is the templated conversation that the body continues without repeating it."""
        self.id, self.created = self.id_prefix + uuid.uuid4().hex, int(time.time())
        self.api, self.body, self.history = api, body, history
        self.model = string(body.get("model")) or MODEL
        sampling = api.options_with_length(body)
        for name in api.length_fields:
            if sampling.get(name) is not None and not count(sampling[name]):
                raise RefusedError(f"{name} must be a whole number, at least 1.")
        generation = generate(
            self.prompt(),
            limit=api.own_length(body) or self.default_limit,
            ignore_eos=bool(sampling.get("ignore_eos")),
            salt=string(body.get("cache_salt")),
            context_tokens=context_tokens,
        )
        self.job, self.words, self.reason = generation.job, generation.words, self.reasons[generation.at_limit]
        self.sent = 0  # words

    @property
    def text(self) -> str:
        return "".join(self.words[: self.sent])

    def prompt(self) -> bytes:
        messages, tools, _ = self.api.split(self.body)
        if not messages:
            raise RefusedError(f"{self.api.messages_field} must be a list with at least one message.")
        instructions = [message for message in messages[:1] if self.api.role(message) == "instructions"]
        self.history += templated(self.api, messages[len(instructions) :])  # a later turn brings its own instructions
        return b"".join([dumps(tools) if tools else b"", templated(self.api, instructions), self.history, ASSISTANT])

    def event(self, frame: Json) -> bytes:
        return b"data: %b\n\n" % dumps(frame)

    def opening(self) -> list[Json]:
        """The frames that go out with the first token."""
        return []

    def token(self, word: str) -> Json:
        raise NotImplementedError

    def closing(self) -> list[Json]:
        raise NotImplementedError

    def whole(self) -> Json:
        raise NotImplementedError


class _PromptAnswer(Answer):
    def prompt(self) -> bytes:
        given = self.body.get(self.api.messages_field) or self.body.get("input_ids")
        if isinstance(given, list) and len(given) == 1 and isinstance(given[0], str | list):
            given = given[0]
        if isinstance(given, list) and all(count(token) is not None for token in given):
            given = " ".join(map(str, given))
        if not isinstance(given, str):
            raise RefusedError(f"{self.api.messages_field} must be one string or one list of token ids.")
        return plain(given)


class ChatAnswer(Answer):
    id_prefix = "chatcmpl-"
    objects: ClassVar[tuple[str, str]] = ("chat.completion", "chat.completion.chunk")

    def __init__(self, api: Api, body: Json, history: bytes, context_tokens: int) -> None:
        super().__init__(api, body, history, context_tokens)
        self._choices = count(body.get("n") or 1) or 0
        if not 1 <= self._choices <= _MAX_CHOICES:
            raise RefusedError(f"n must be a whole number from 1 to {_MAX_CHOICES}.")
        options = body["stream_options"] if isinstance(body.get("stream_options"), dict) else {}
        self._final_usage = options.get("include_usage")
        self._running_usage = self._final_usage and options.get("continuous_usage_stats")
        kind = self.objects[bool(body.get("stream"))]
        self._head = {"id": self.id, "object": kind, "created": self.created, "model": self.model}

    def _usage(self) -> Json:
        prompt, output = self.job.prompt_tokens, self.sent * self._choices
        return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}

    def _full_usage(self) -> Json:
        return {"usage": {**self._usage(), "prompt_tokens_details": {"cached_tokens": self.job.cached_tokens}}}

    def _frame(self, choice: Json, reason: str | None = None) -> Json:
        choices = [{"index": index, **choice, "finish_reason": reason} for index in range(self._choices)]
        return {**self._head, "choices": choices, "usage": self._usage() if self._running_usage else None}

    def _delta(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def opening(self) -> list[Json]:
        return [self._frame({"delta": {"role": "assistant", "content": ""}})]

    def token(self, word: str) -> Json:
        return self._frame(self._delta(word))

    def closing(self) -> list[Json]:
        usage = [{**self._head, "choices": [], **self._full_usage()}] if self._final_usage else []
        return [self._frame(self._delta(""), self.reason), *usage]

    def whole(self) -> Json:
        return self._frame({"message": {"role": "assistant", "content": self.text}}, self.reason) | self._full_usage()


class CompletionsAnswer(_PromptAnswer, ChatAnswer):
    id_prefix = "cmpl-"
    default_limit = 16
    objects = ("text_completion", "text_completion")

    def _delta(self, text: str) -> Json:
        return {"text": text}

    def opening(self) -> list[Json]:
        return []

    def whole(self) -> Json:
        return self._frame(self._delta(self.text), self.reason) | self._full_usage()


class GenerateAnswer(_PromptAnswer):
    id_prefix = ""
    default_limit = 128

    def _frame(self, reason: Json | None) -> Json:
        tokens = {"prompt_tokens": self.job.prompt_tokens, "cached_tokens": self.job.cached_tokens}
        meta = {"id": self.id, "finish_reason": reason, "completion_tokens": self.sent, **tokens}
        return {"text": self.text, "meta_info": meta}

    def token(self, word: str) -> Json:
        return self._frame(None)

    def closing(self) -> list[Json]:
        return [self.whole()]

    def whole(self) -> Json:
        return self._frame({"type": self.reason})


class _NamedEventAnswer(Answer):
    last_line = b""

    def event(self, frame: Json) -> bytes:
        return b"event: %b\n%b" % (frame["type"].encode(), super().event(frame))


class MessagesAnswer(_NamedEventAnswer):
    id_prefix = "msg_"
    reasons = ("end_turn", "max_tokens")

    def _usage(self) -> Json:
        cached = self.job.cached_tokens
        prompt = {"input_tokens": self.job.prompt_tokens - cached, "cache_read_input_tokens": cached}
        return {**prompt, "cache_creation_input_tokens": 0, "output_tokens": self.sent}

    def opening(self) -> list[Json]:
        return [
            {"type": "message_start", "message": {**self.whole(), "content": [], "stop_reason": None}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        ]

    def token(self, word: str) -> Json:
        return {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": word}}

    def closing(self) -> list[Json]:
        delta = {"stop_reason": self.reason, "stop_sequence": None}
        return [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": delta, "usage": self._usage()},
            {"type": "message_stop"},
        ]

    def whole(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        ending = {"stop_reason": self.reason, "stop_sequence": None, "usage": self._usage()}
        return {**head, "content": [{"type": "text", "text": self.text}], **ending}


class ResponsesAnswer(_NamedEventAnswer):
    id_prefix = "resp_"
    reasons = ("completed", "incomplete")
    _events = 0

    def event(self, frame: Json) -> bytes:
        self._events += 1
        return super().event({**frame, "sequence_number": self._events - 1})

    def _part(self) -> Json:
        return {"type": "output_text", "text": self.text, "annotations": []}

    def _item(self, status: str, content: list[Json]) -> Json:
        return {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "status": status, "content": content}

    def _in_part(self, kind: str, **fields: Any) -> Json:
        return {
            "type": f"response.{kind}",
            "item_id": f"msg_{self.id}",
            "output_index": 0,
            "content_index": 0,
            **fields,
        }

    def opening(self) -> list[Json]:
        begun: Json = {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        return [
            {"type": "response.created", "response": self.whole() | begun},
            {"type": "response.output_item.added", "output_index": 0, "item": self._item("in_progress", [])},
            self._in_part("content_part.added", part=self._part()),
        ]

    def token(self, word: str) -> Json:
        return self._in_part("output_text.delta", delta=word, logprobs=[])

    def closing(self) -> list[Json]:
        response = self.whole()
        return [
            self._in_part("output_text.done", text=self.text, logprobs=[]),
            self._in_part("content_part.done", part=self._part()),
            {"type": "response.output_item.done", "output_index": 0, "item": response["output"][0]},
            {"type": f"response.{'failed' if self.reason == 'abort' else self.reason}", "response": response},
        ]

    def whole(self) -> Json:
        status = "cancelled" if self.reason == "abort" else self.reason
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item("completed" if status == "completed" else "incomplete", [self._part()])],
            "usage": {
                "input_tokens": self.job.prompt_tokens,
                "input_tokens_details": {"cached_tokens": self.job.cached_tokens},
                "output_tokens": self.sent,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": self.job.prompt_tokens + self.sent,
            },
        }


ANSWERS: dict[str, type[Answer]] = {
    "chat": ChatAnswer,
    "completions": CompletionsAnswer,
    "responses": ResponsesAnswer,
    "messages": MessagesAnswer,
    "generate": GenerateAnswer,
}
