"""What the formats with text have in common: finding the API, decoding a reply, and linking the turns."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import polars as pl

from tracekit.common.jsonio import Json, dumps, loads
from tracekit.common.limits import MAX_TIME_NS
from tracekit.formats.ingest.source import Source
from tracekit.link.linker import Call, link_on_disk
from tracekit.wire.apis import api_at, api_like

NOT_LLM_CALLS = "calls to other APIs, left out"
_LEAST_BYTES_PER_TOKEN = 1.5  # even digits and code take more
_TEMPLATE_BYTES = 64  # what a template adds to the shortest prompt

# A gateway logs these with the body. They hold keys, or would choose where a replayed request goes.
_GATEWAY_FIELDS = re.compile(
    r"api_(key|base)|base_url|\w*headers|secret_fields|proxy_server_request|(litellm|aws|azure|vertex)_\w+"
)


def linked(source: Source, calls: Iterable[Call], *, may_stream: bool = False) -> pl.DataFrame:
    """The rows, on the file's own clock. A call whose body holds only a model gives a row of lengths alone.

    With `may_stream`, they stay on disk as `source.journal`, and only their ids, times and links are returned.
    """
    credentials: set[str] = set()
    journal = link_on_disk(_usable(source, calls), source.options.count_tokens, credentials)
    if credentials:
        source.notes.append(f"left out the credentials in {', '.join(sorted(credentials))}")
    if may_stream and journal.links.height:
        source.journal = journal
        return journal.links
    with closing(journal):
        if journal.links.is_empty():
            raise source.error("has no LLM calls.")
        return journal.frame()


def _usable(source: Source, calls: Iterable[Call]) -> Iterator[Call]:
    first_ns, last_ns = math.inf, 0
    for call in calls:
        if not (_has_text(call) or call.input_tokens):
            source.count("rows with no prompt length, left out", 1)
            continue
        source.count("requests logged without their whole text, given generated prompts", not _has_text(call))
        first_ns, last_ns = min(first_ns, call.start_ns), max(last_ns, call.start_ns, call.end_ns or 0)
        if first_ns < 0 or last_ns > 2**62 or last_ns - first_ns > MAX_TIME_NS:
            raise source.error("has times that span over 10 years. Check --time-unit, and look for a stray date.")
        body = _without_secrets(call.body)
        yield call if len(body) == len(call.body) else replace(call, body=body)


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
