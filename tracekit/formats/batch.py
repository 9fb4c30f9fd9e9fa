"""OpenAI Batch input, and lines that are bare request bodies. Neither has times or replies."""

import polars as pl

from tracekit.formats.ingest.calls import NOT_LLM_CALLS, api_of_body, api_of_url, linked
from tracekit.formats.ingest.source import Source
from tracekit.formats.tables.log import ANY_LOG
from tracekit.link.linker import Call
from tracekit.wire.reply import string


def recognises(source: Source) -> bool:
    body = source.first.get("body", source.first)
    return (
        isinstance(body, dict)
        and bool("custom_id" in source.first or ("model" in body and api_of_body(body)))
        and not ANY_LOG.recognises(source)
    )


def read(source: Source) -> pl.DataFrame:
    source.has_times = False
    calls: list[Call] = []
    for at, record in source.records():
        if not isinstance(body := record.get("body", record), dict) or not body:
            raise source.error("has a body that is not a JSON object of a request.", at)
        if api := api_of_url(string(record["url"])) if "url" in record else api_of_body(body):
            # With a session each, no two are taken for turns of one conversation.
            calls.append(Call(api=api, body=body, start_ns=0, status=None, session=str(len(calls))))
        else:
            source.count(NOT_LLM_CALLS)
    return linked(source, calls)
