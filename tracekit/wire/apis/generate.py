"""SGLang's native /generate, where each frame repeats all the text so far unless the server is told otherwise."""

from typing import Any, ClassVar

from tracekit.common.jsonio import Json, dumps
from tracekit.wire.apis.completions import PromptApi
from tracekit.wire.reply import NOTHING, Chunk, Output, Reply
from tracekit.wire.values import count, string


class GenerateReply(Reply):
    def __init__(self) -> None:
        super().__init__()
        self._so_far = ""
        self._incremental = False
        self._delta_frame: Json | None = None

    def event(self, name: str, data: bytes) -> Chunk:
        self._delta_frame = None
        kind, text, tokens, data, choice = super().event(name, data)
        return kind, text, tokens, data if self._delta_frame is None else dumps(self._delta_frame), choice

    def read_frame(self, frame: Json) -> Output:
        meta, text, ids = frame.get("meta_info") or {}, string(frame.get("text")), frame.get("output_ids")
        tokens_before, tokens = self.output_tokens or 0, count(meta.get("completion_tokens"))
        self.response_id = self.response_id or string(meta.get("id")) or None
        if self.input_tokens and not meta.get("finish_reason"):
            self.take_running_count(tokens)
        else:
            self.take_usage(meta)
        if reason := meta.get("finish_reason"):
            self.finish_reason = str(reason.get("type") if isinstance(reason, dict) else reason)
        # The ids tell the two styles apart even where one token repeats; the text is the next best sign.
        if ids and tokens:
            self._incremental |= len(ids) < tokens
        elif text and not meta.get("finish_reason"):
            self._incremental |= not text.startswith(self._so_far.rstrip("\ufffd"))
        if not self._incremental:
            text, self._so_far = text[len(self._so_far) :], max(text, self._so_far, key=len)
            self._delta_frame = {**frame, "text": text} | ({"output_ids": ids[tokens_before:]} if ids else {})
        if not text:
            return NOTHING
        self.text.append(text)
        return "text", text

    def messages(self) -> list[Any]:
        return ["".join(self.text)]


class Generate(PromptApi):
    name = "generate"
    path = "/generate"
    reply = GenerateReply
    messages_field = "text"
    length_fields = ("max_new_tokens",)
    least_length_field = "min_new_tokens"
    sampling_names: ClassVar = {
        name: name
        for name in ("temperature", "top_p", "top_k", "min_p", "stop", "n", "frequency_penalty", "presence_penalty")
    }

    def is_call(self, body: Json) -> bool:
        return self.unsplit_prompt(body) is not None

    def likeness(self, body: Json) -> int:
        return int("sampling_params" in body and self.is_call(body))

    def unsplit_prompt(self, options: Json) -> Any:
        return options.get("text", options.get("input_ids"))

    def set_model(self, options: Json, name: str) -> None:
        """The server has only one."""

    def options_with_length(self, options: Json) -> Json:
        if not isinstance(options.get("sampling_params"), dict):
            options["sampling_params"] = {}
        sampling: Json = options["sampling_params"]
        return sampling
