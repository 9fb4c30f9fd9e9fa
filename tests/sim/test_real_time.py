"""A twin behind HTTP, and the routers on real URLs."""

import polars as pl
import pytest

import tracekit
from tracekit import InputError
from tracekit.jobs.serve import simulated_server


def test_a_twin_routes_and_caches_as_its_servers_do_in_real_time(twin_file, tmp_path):
    twin = twin_file(delay_ms=5)
    # Two documents, each asked about twice, in an order that turns and sessions would both scatter.
    added = [
        [{"role": "user", "blocks": [{"id": document, "tokens": 1600}, {"id": 10 + number, "tokens": 40}]}]
        for number, document in enumerate([1, 2, 2, 1])
    ]
    arrivals = [at * 10**8 for at in (0, 0, 5, 5)]
    trace = pl.DataFrame({"arrival_ns": arrivals, "input_tokens": 1640, "output_tokens": 3, "added": added})
    with simulated_server(twin=twin) as one, simulated_server(twin=twin) as other:
        real = tracekit.replay(trace, url=[one, other], router="prefix", output=tmp_path / "real")
    predicted = tracekit.replay(trace, twin=twin, replicas=2, router="prefix", output=tmp_path / "predicted")
    for report in (real, predicted):
        run = tracekit.load_run(report)
        requests = run.requests.sort("id").with_columns(run.metrics.ttft_ms()).collect()
        assert [run.info.target.urls.index(url) for url in requests["url"]] == [0, 1, 1, 0]
        assert requests["cached_tokens"].to_list() == pytest.approx([0, 0, 1600, 1600], abs=32)
        assert requests["ttft_ms"][0] > 175  # the delay, and a step of 1,640 tokens


def test_a_speed_does_not_go_with_a_twin(twin_file):
    with pytest.raises(InputError, match="--decode-speed does not go with --twin"):
        tracekit.serve(twin=twin_file(), decode_speed=100)
