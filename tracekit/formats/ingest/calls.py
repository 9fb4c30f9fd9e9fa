"""What the formats with text have in common: finding the API, decoding a reply, and linking the turns."""

import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import polars as pl

from tracekit.common.jsonio import Json, dumps, loads
from tracekit.common.limits import MAX_TIME_NS
from tracekit.formats.ingest.source import Source
from tracekit.link.linker import Call, link_calls
from tracekit.wire.apis import api_at, api_like
from tracekit.wire.reply import string

NOT_LLM_CALLS = "calls that do not generate text, left out"
_LEAST_BYTES_PER_TOKEN = 1.5  # even digits and code take more
_TEMPLATE_BYTES = 64  # what a template adds to the shortest prompt

# A gateway logs these with the body. They hold keys, or would choose where a replayed request goes.
_GATEWAY_FIELDS = re.compile(
    r"api_(key|base)|base_url|\w*headers|secret_fields|proxy_server_request|(litellm|aws|azure|vertex)_\w+"
)


def linked(source: Source, calls: Iterable[Call]) -> pl.DataFrame:
    """The rows, on the file's own clock. A call whose body holds only a model gives a row of lengths alone."""
    exchanges = list(calls)
    usable = [
        replace(call, body=_without_secrets(call.body)) for call in exchanges if _has_text(call) or call.input_tokens
    ]
    source.count("rows with no prompt length, left out", len(exchanges) - len(usable))
    if not usable:
        raise source.error("has no LLM calls.")
    starts = [call.start_ns for call in usable]
    if (
        min(starts) < 0
        or max(starts) > 2**62
        or max(call.end_ns or call.start_ns for call in usable) - min(starts) > MAX_TIME_NS
    ):
        raise source.error("has times that span over 10 years. Check --time-unit, and look for a stray date.")
    has_text = pl.Series([_has_text(call) for call in sorted(usable, key=lambda call: call.start_ns)])
    source.count("requests logged without their whole text, given generated prompts", len(has_text.not_().arg_true()))
    return link_calls(usable, source.options.count_tokens).with_columns(
        pl.col("arrival_ns") + min(starts), *(pl.when(has_text).then(name) for name in ("added", "options", "reply"))
    )


def holds_the_prompt(body: Json, input_tokens: int | None) -> bool:
    """False where tools or media were not logged, or the text was cut short, so that it would be a lighter load."""
    return len(dumps(body)) >= _LEAST_BYTES_PER_TOKEN * (input_tokens or 0) - _TEMPLATE_BYTES


def _has_text(call: Call) -> bool:
    return bool(call.body.keys() - {"model"})


def _without_secrets(body: Json) -> Json:
    kept = {name: value for name, value in body.items() if not _GATEWAY_FIELDS.fullmatch(name)}
    if isinstance(kept.get("metadata"), dict) and any(re.search("api_key|headers", name) for name in kept["metadata"]):
        del kept["metadata"]
    return kept


def api_of_url(url: str) -> str | None:
    api = api_at(re.split("[?#]", url)[0])
    return api.name if api else None


def api_of_body(body: Json) -> str | None:
    """For a log that does not say where a request went."""
    if "embed" in string(body.get("model")):
        return None
    api = api_like(body)
    return api.name if api else None


def parsed(value: Any) -> Any:
    """What a string of JSON holds, or None if it is not JSON. Any other value is given back."""
    try:
        return loads(value) if isinstance(value, str) else value
    except ValueError:
        return None


def unix_ns(moment: datetime) -> int:
    """A time without a zone is taken as UTC."""
    since = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)
    return since // timedelta(microseconds=1) * 1000
