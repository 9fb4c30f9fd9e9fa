"""Small traces with text, and the requests that a worker would make of them."""

import json

import polars as pl

from tracekit.replayer.driver.feed import family_numbers
from tracekit.replayer.plan import Endpoint
from tracekit.replayer.setup.survey import as_row
from tracekit.replayer.worker.requests import RequestBuilder
from tracekit.replayer.worker.schedule import Family, Task
from tracekit.trace.read import Trace
from tracekit.wire.apis import APIS
from tracekit.wire.urls import parse_url

ENDPOINTS = [Endpoint(parse_url("localhost"), ("127.0.0.1", 80))]


def with_text(*bodies, api="chat", **columns):
    rows = []
    for body in bodies:
        messages, tools, options = APIS[api].split(body)
        added = [{"role": APIS[api].role(message), "json": json.dumps(message)} for message in messages]
        rows.append(
            {
                "arrival_ns": 0,
                "api": api,
                "added": added or None,
                "tools": tools and json.dumps(tools),
                "options": json.dumps(options),
            }
        )
    return pl.DataFrame(rows).with_columns(**{"output_tokens": 4} | columns)


def rows_of(frame, lap=0):
    trace = Trace(frame)
    return [as_row(row) for row in trace.frame().with_columns(family=family_numbers(trace), lap=lap).to_dicts()]


def requests_for(rows, settings, builder=None):
    builder, family = builder or RequestBuilder(settings, ENDPOINTS), Family(len(rows), 0)
    family.tasks = {row.id: Task(row, family) for row in rows}
    return [builder.request(task) for task in family.tasks.values()]


def bodies_for(rows, settings, builder=None):
    return [json.loads(request.body) for request in requests_for(rows, settings, builder)]
