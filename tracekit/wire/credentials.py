"""The one rule that finds credentials in a request's body.

A credential is known by its field's name, or by the look of a value that fills a whole field. What people and models
wrote is never touched: text, the arguments of tool calls, and schemas that merely have a property called `token`.
"""

import re
from functools import lru_cache
from typing import Any

from tracekit.common.jsonio import dumps, loads

# Names are matched in snake case. Some words tell wherever they stand, and others only as the last.
_SECRET_NAME = re.compile(
    r"(^|_)(secrets?|password|passwd|passphrase|credentials?|authori[sz]ation|api_?keys?|access_?key)(_|$)"
    r"|(^|_)(auth|authentication|oauth|cookies?|bearer|jwt|headers?|key|(access|auth|api)?token)$"
    r"|(^|_)(connection_string|user_config)$|^aws_"
)
_HARMLESS_KEY = re.compile(r"(cache|extra|routing|affinity|partition|idempotency)_key$")
_MODEL_TOKEN = re.compile(r"<.*>|\[.*\]")  # such as an eos_token
_SECRET_PARAMETERS = ("sig", "signature", "x_amz_signature", "x_goog_signature", "code")
_SECRET_VALUE = re.compile(r"(Bearer|Basic) [\w.~+/=-]{12,}|(sk-|ghp_|github_pat_|xox[abp]-|hf_|AIza)[\w-]{20,}")
_URL = re.compile(r"([a-z][a-z0-9+]*://)([^/?#\s]*@)?([^?#\s]*)(?:\?([^#\s]*))?(#\S*)?")
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+")

# Strings under these names are text, whatever they look like.
_TEXT_FIELDS = (
    *("content", "text", "input", "output", "prompt", "instructions", "system", "description", "arguments"),
    *("thinking", "reasoning", "reasoning_content", "refusal", "query", "documents", "texts", "stop", "data"),
)
# In an object that has a name, such as a tool or a call, these hold its schema or what the model wrote.
_WRITTEN_FIELDS = frozenset(
    ["parameters", "input_schema", "output_schema", "input_examples", "input", "arguments", "action", "actions"]
)
_SCHEMA_FIELDS = frozenset(["schema", "json_schema", "guided_json", "structured_outputs", "logprobs", "top_logprobs"])
_DEEPEST = 64

MAY_HOLD_CREDENTIALS = (
    r"(?i)(secret|passw|passphrase|credential|auth|cookie|bearer|jwt|header|key|token|connection.?string|user.?config)"
    r'[\w. -]*"\s*:|"aws|[:,\[]\s*"(bearer |basic |sk-|ghp_|github_pat_|xox|hf_|aiza|[a-z0-9+]+:\\?/\\?/[^"\s]*[@?])'
)
"""JSON that does not match this holds none. It lets polars pass over nearly all of a trace."""


def without_credentials(value: Any, found: set[str] | None = None) -> Any:
    """A body, or any part of one, without its credentials. The very same object if it has none.

    The names of the fields that held them are added to `found`.
    """
    return _cleaned(value, "content", set() if found is None else found, 0)


def json_without_credentials(json: str, found: set[str] | None = None) -> str:
    value = loads(json)
    cleaned = without_credentials(value, found)
    return json if cleaned is value else dumps(cleaned).decode()


def _cleaned(value: Any, field: str, found: set[str], depth: int) -> Any:
    if type(value) is str:
        return value if field in _TEXT_FIELDS else _cleaned_url(value, field, found)
    if depth > _DEEPEST:
        return value
    if type(value) is list:
        items = [_cleaned(item, field, found, depth + 1) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if type(value) is not dict:
        return value
    kept, is_changed = {}, False
    for name, inner in value.items():
        if (type(inner) is str and name in _TEXT_FIELDS) or _is_prompt(name, value):
            kept[name] = inner
        elif _is_credential(name, inner):
            found.add(name)
            is_changed = True
        else:
            kept[name] = _cleaned(inner, name, found, depth + 1)
            is_changed |= kept[name] is not inner
    return kept if is_changed else value


def _is_prompt(name: str, holder: dict[str, Any]) -> bool:
    if name == "properties":
        return holder.get("type") == "object"
    is_call = "name" in holder or "call_id" in holder
    return name in _SCHEMA_FIELDS or (name in _WRITTEN_FIELDS and is_call and "model" not in holder)


def _is_credential(name: str, value: Any) -> bool:
    if not value or type(value) not in (str, dict, list):
        return False
    if _is_secret_name(name):
        return not (type(value) is str and name.lower().endswith("token") and _MODEL_TOKEN.fullmatch(value))
    return type(value) is str and name not in _TEXT_FIELDS and _SECRET_VALUE.fullmatch(value) is not None


@lru_cache(maxsize=4096)
def _is_secret_name(name: str) -> bool:
    name = _snake_case(name)
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_KEY.search(name)


def _snake_case(name: str) -> str:
    return _WORD_BREAK.sub("_", name).lower()


def _cleaned_url(text: str, field: str, found: set[str]) -> str:
    """A URL without its password and the keys in its query. Any other string is given back."""
    if "://" not in text[:20] or not (url := _URL.fullmatch(text)):
        return text
    scheme, userinfo, place, query, fragment = url.groups("")
    pairs = query.split("&") if query else []
    kept = [pair for pair in pairs if not _is_secret_parameter(pair.partition("=")[0])]
    if not userinfo and len(kept) == len(pairs):
        return text
    found.add(field)
    return scheme + place + ("?" if kept else "") + "&".join(kept) + fragment


def _is_secret_parameter(name: str) -> bool:
    return _is_secret_name(name) or _snake_case(name) in _SECRET_PARAMETERS
