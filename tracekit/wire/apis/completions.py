"""OpenAI Completions. Its messages are strings, which run together into one prompt."""

from typing import Any

from tracekit.common.jsonio import Json
from tracekit.wire import plain
from tracekit.wire.apis.base import Api, Message, Parts
from tracekit.wire.apis.chat import ChatReply, ask_for_usage
from tracekit.wire.profiles import Profile
from tracekit.wire.reply import NOTHING, Output, string


class CompletionsReply(ChatReply):
    read_plain = staticmethod(plain.completions)

    def read_choice(self, choice: Json, keep: bool) -> Output:
        text = string(choice.get("text"))
        if text and keep:
            self.text.append(text)
        return ("text", text) if text else NOTHING

    def messages(self) -> list[Any]:
        return ["".join(self.text)]


class PromptApi(Api):
    needs_length = True

    def split(self, body: Json) -> Parts:
        options = dict(body)
        is_text = isinstance(options.get(self.messages_field), str)
        return Parts([options.pop(self.messages_field)] if is_text else [], None, options)

    def write_messages(self, messages: list[Message]) -> list[bytes]:
        return [b'"%b":"' % self.messages_field.encode(), *(message[1:-1] for _, message in messages), b'"']

    def message(self, role: str, text: str) -> Any:
        return text


class Completions(PromptApi):
    name = "completions"
    path = "/v1/completions"
    reply = CompletionsReply
    messages_field = "prompt"

    def set_stream(self, options: Json, stream: bool, profile: Profile) -> None:
        ask_for_usage(options, stream, profile)
