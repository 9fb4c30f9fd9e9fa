"""OpenAI Completions. Its messages are strings, which run together into one prompt."""

from typing import Any, ClassVar

from tracekit.common.jsonio import Json
from tracekit.wire.apis.base import Api, Encoded, Lose, Parts
from tracekit.wire.apis.chat import SAMPLING
from tracekit.wire.apis.chat_reply import CompletionsReply
from tracekit.wire.conversation import Media, Message, Part, Reasoning, Settings, Text, ToolCall, ToolResult, lines_of
from tracekit.wire.values import string


class PromptApi(Api):
    needs_length = True
    has_roles = False

    def split(self, body: Json) -> Parts:
        options = dict(body)
        is_text = isinstance(options.get(self.messages_field), str)
        return Parts([options.pop(self.messages_field)] if is_text else [], None, options)

    def join_messages(self, messages: list[Encoded]) -> list[bytes]:
        return [b'"%b":"' % self.messages_field.encode(), *(message[1:-1] for _, message in messages), b'"']

    def message(self, role: str, text: str) -> Any:
        return text

    def read_parts(self, message: Any) -> list[Part]:
        return [Text(string(message))]

    def write(self, message: Message, lose: Lose) -> list[Any]:
        texts = []
        for part in message.parts:
            match part:
                case Text(text) | Reasoning(text):
                    texts.append(text)
                case ToolCall(_, name, arguments):
                    texts.append(name + arguments)
                case ToolResult(_, result):
                    texts.append(lines_of(result))
                case Media(kind):
                    lose(f"{kind} content")
        return ["\n".join(texts)]

    def write_settings(self, settings: Settings, lose: Lose) -> Json:
        if settings.output_format:
            lose("structured output")
        if settings.reasoning_effort:
            lose("the reasoning effort")
        return super().write_settings(settings, lose)

    def choices(self, options: Json) -> int:
        """A list is several prompts, unless it is the token ids of one."""
        prompts = self.unsplit_prompt(options)
        is_several = isinstance(prompts, list) and bool(prompts) and not isinstance(prompts[0], int)
        return super().choices(options) * (len(prompts) if is_several else 1)


class Completions(PromptApi):
    name = "completions"
    path = "/v1/completions"
    reply = CompletionsReply
    messages_field = "prompt"
    usage_is_optional = True
    sampling_names: ClassVar = {name: name for name in SAMPLING}
