"""Moves a recorded body to another API. Only plain text and the common options can go."""

from typing import Any

from tracekit.common.jsonio import Json
from tracekit.wire.apis.base import Api, text_of, with_text
from tracekit.wire.profiles import PROFILES

_SAMPLING = ("temperature", "top_p")
_NO_EFFECT_ON_LOAD = ("model", "stream_options", "user", "metadata", "store", "previous_response_id", "sampling_params")
_PLAIN_MESSAGE_KEYS = ("role", "content", "type", "id", "status")
_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system", "instructions": "system"}


class CannotCarryError(ValueError):
    """Its text names what would be lost."""


def carry_options(options: Json, tools: object, source: Api, target: Api) -> Json:
    if tools:
        raise CannotCarryError("its tools")
    length, moved = source.own_length(options), {"stream": bool(options.get("stream"))}
    for name, value in (options | source.options_with_length(options)).items():
        if name in _SAMPLING:
            target.options_with_length(moved)[name] = value
        elif value and name not in ("stream", *source.length_fields, *_NO_EFFECT_ON_LOAD) and (name, value) != ("n", 1):
            raise CannotCarryError(f"its field {name!r}")
    if length:
        target.set_length(moved, length, PROFILES["generic"])
    return moved


def carry_message(message: Any, source: Api, target: Api, *, is_first: bool, is_reply: bool = False) -> Any:
    """`is_reply` is for the pieces of a plain prompt, which name no role."""
    role = "assistant" if is_reply and isinstance(message, str) else _ROLES.get(source.role(message))
    if role is None or (role == "system" and not is_first and target.name == "messages"):
        raise CannotCarryError(f"its {source.role(message)} message")
    if not isinstance(message, str):
        rest = with_text(message, "") if isinstance(message, dict) else {"content": True}
        if lost := next((key for key, value in rest.items() if value and key not in _PLAIN_MESSAGE_KEYS), None):
            raise CannotCarryError(f"a message's {lost}")
        if rest.get("content") or rest.get("type") not in (None, "message"):
            raise CannotCarryError("a message that is not plain text")
    return target.message(role, text_of(message))
