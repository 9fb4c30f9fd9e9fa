"""What a replay would send, worked out without touching the network."""

from typing import Any

import polars as pl

from tracekit.common.secrets import json_without
from tracekit.common.units import SECOND
from tracekit.replayer.options import ReplayOptions
from tracekit.replayer.setup.caller import request_for
from tracekit.replayer.setup.check import on_api
from tracekit.replayer.setup.preflight import unprobed_settings
from tracekit.replayer.setup.survey import Survey
from tracekit.replayer.setup.target import Target
from tracekit.replayer.worker.requests import RequestBuilder
from tracekit.wire.apis import APIS


def describe(options: ReplayOptions, target: Target, survey: Survey) -> dict[str, Any]:
    """The counts are for one lap of --loop. Times are null where the server sets the pace."""
    planned_s = pl.col("arrival_ns") / options.speed_factor / SECOND
    rows = survey.sent("arrival_ns", "input_tokens", "output_tokens")
    totals = rows.select(
        requests=pl.len(),
        input_tokens=pl.sum("input_tokens"),
        output_tokens=pl.sum("output_tokens"),
        duration_s=planned_s.max(),
    )
    peak = rows.group_by(planned_s.floor()).len().select(pl.max("len"))
    endpoints = [target.endpoint(url, connect=False) for url in target.urls]
    first = survey.first_row()
    first = on_api(first, target.api) if target.api and APIS[first.api].generates else first
    request = request_for(first, RequestBuilder(unprobed_settings(options, target, survey), endpoints))
    described = totals.collect(engine="streaming").row(0, named=True)
    return described | {
        "duration_s": described["duration_s"] if options.has_schedule else None,
        "peak_requests_per_s": peak.collect(engine="streaming").item() if options.has_schedule else None,
        "first_route": target.urls[0].route(request.api.path).partition("?")[0],
        "first_body": json_without(target.secrets, request.body),
    }
