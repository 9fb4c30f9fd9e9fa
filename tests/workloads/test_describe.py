import re
import tomllib

import numpy as np
import polars as pl
import pytest

import tracekit
from tracekit.common.errors import InputError
from tracekit.trace.read import read_trace
from tracekit.workloads import generate, generator
from tracekit.workloads.describe import calibrate, description, groups
from tracekit.workloads.distributions import Spread, counts

TWO_TENANTS = """
rate = 20
duration = "3m"

[[groups]]
name = "acme-support"
model = "acme-large"
share = 3
turns = "2..6"
think_time = "4s+-2s"
message_tokens = "40..200"
prefixes = [{ tokens = 600, count = 3 }]

[[groups]]
name = "acme-sorting"
model = "acme-small"
share = 1
arrivals = "gamma"
burstiness = 3
message_tokens = "2000+-500"
output_tokens = 4
"""


@pytest.fixture
def made(tmp_path):
    def make(text, **options):
        (path := tmp_path / "workload.toml").write_text(text)
        return read_trace(generate(path, **options)[0])

    return make


@pytest.fixture(autouse=True)
def small_trials(monkeypatch, request):
    if not request.node.get_closest_marker("rig"):
        monkeypatch.setattr(description, "_SETTLED_SESSIONS", 200)
        monkeypatch.setattr(description, "_SETTLED_REQUESTS", 2000)
        monkeypatch.setattr(generator, "_PILOT_REQUESTS", 5000)


def assert_alike(again, trace):
    got, wanted = tracekit.inspect(again), tracekit.inspect(trace)
    assert got["requests_per_s"] == pytest.approx(wanted["requests_per_s"], rel=0.1)
    assert got["ideal_hit_ratio"] == pytest.approx(wanted["ideal_hit_ratio"], abs=0.03)
    for length in ("input_length", "output_length"):
        for percentile in ("p50", "p90"):
            assert got[length][percentile] == pytest.approx(wanted[length][percentile], rel=0.1)


def test_the_printed_workload_finds_what_made_the_trace_and_names_nothing(made):
    trace = made(TWO_TENANTS)
    described = tracekit.workload_of(trace)
    assert "acme" not in described.text and described.warnings == []
    chat, sorting = tomllib.loads(described.text)["groups"]
    assert (chat["share"], sorting["share"]) == pytest.approx((75, 25), abs=2)
    assert chat["prefixes"][0]["count"] == 3 and chat["prefixes"][0]["tokens"] == pytest.approx(600, rel=0.1)
    assert "burstiness" not in chat and sorting["burstiness"] == pytest.approx(3, rel=0.25)
    assert float(chat["think_time"]["percentiles"]["50"].removesuffix("s")) == pytest.approx(3.6, rel=0.1)
    assert_alike(made(described.text, seed=5), trace)


def test_an_outliers_length_is_not_in_the_file():
    lengths = np.r_[np.random.default_rng(0).integers(100, 900, 10_000), 777_777]
    trace = pl.DataFrame({"arrival_ns": np.arange(len(lengths)) * 10**8, "input_tokens": lengths, "output_tokens": 20})
    numbers = [float(number) for number in re.findall(r"= ([\d.]+)", tracekit.workload_of(trace).text)]
    assert 800 < max(numbers) < 100_000


def thinking_chats():
    """No turn carries the long reply before it."""
    ids = np.arange(400)
    blocks = [[{"role": "user", "blocks": [{"id": int(id_), "tokens": 100}]}] for id_ in ids]
    return pl.DataFrame({"id": ids, "arrival_ns": ids * 10**9, "added": blocks, "output_tokens": 5000}).with_columns(
        base=pl.when(pl.col("id") % 10 > 0).then(pl.col("id") - 1), input_tokens=(pl.col("id") % 10 + 1) * 100
    )


def test_replies_that_do_not_stay_in_the_history_are_described(made):
    assert_alike(made(tracekit.workload_of(thinking_chats()).text), thinking_chats())


def test_a_description_that_misses_says_in_what(monkeypatch):
    monkeypatch.setattr(groups, "_SHORT_TURNS", 1)  # so that it takes the one turn that keeps its reply for the rule
    monkeypatch.setattr(calibrate, "_MOST_ROUNDS", 0)
    trace = thinking_chats().with_columns(output_tokens=pl.when(pl.col("id") == 0).then(50).otherwise(5000))
    described = tracekit.workload_of(trace)
    assert "does not describe the trace well" in described.text
    assert "input p50, input p90" in described.warnings[0] and "output" not in described.warnings[0]


def test_one_request_is_too_few():
    with pytest.raises(InputError, match="at least two"):
        tracekit.workload_of(pl.DataFrame({"arrival_ns": [0], "input_tokens": [5], "output_tokens": [5]}))


def test_draws_have_the_percentiles_given():
    drawn = counts(Spread(percentiles={"0": 10, "50": 100, "90": 1000, "100": 1000}), "x")(
        np.random.default_rng(0), 400
    )
    assert np.percentile(drawn, [25, 50, 70, 95]) == pytest.approx([32, 100, 316, 1000], rel=0.03)
    with pytest.raises(InputError, match="rise from 0 to 100"):
        counts(Spread(percentiles={"50": 100, "90": 1000}), "x")


@pytest.mark.parametrize("duration", ["1m", "10m"])
def test_texts_that_are_replaced_give_one_hit_ratio_at_any_length(made, duration):
    text = 'rate = 20\n[[groups]]\nname = "a"\nmessage_tokens = 1\nprefixes = [{ tokens = 999, count = 5, uses = 2 }]'
    # Of a Poisson number of picks with mean 2, the first ones are (1 - e^-2) / 2 = 43%.
    assert tracekit.inspect(made(text, duration=duration))["ideal_hit_ratio"] == pytest.approx(0.57, abs=0.03)


def test_sessions_under_way_at_the_start_can_keep_their_history(made):
    group = '[[groups]]\nname = "a"\nturns = 9\nthink_time = "1m"\nfirst_message_tokens = 1000\n'
    kept, fresh = (made(f"rate = 5\nkeep_history = {keep}\n{group}", duration="30s") for keep in ("true", "false"))
    assert set(fresh["input_tokens"]) == {1000}
    assert set(kept["input_tokens"]) == {1000 + 200 * turn for turn in range(9)}
    for row in kept.iter_rows(named=True):
        assert sum(block["tokens"] for message in row["added"] for block in message["blocks"]) == row["input_tokens"]


@pytest.mark.rig
@pytest.mark.parametrize("files", ["bailian/*", "weka/*", "mooncake/conv*", "mooncake/arxiv*"])
def test_public_traces_are_described_within_a_tenth(shared, tmp_path, made, files):
    trace = read_trace(tracekit.import_trace(sorted((shared / "data").glob(files)), tmp_path / "trace.parquet"))
    assert_alike(made(tracekit.workload_of(trace).text, seed=7), trace)
