"""A twin that is known makes a run, and `fit` has to find it again from the chunks alone."""

import json

import numpy as np
import polars as pl
import pytest

import tracekit
from tracekit import InputError
from tracekit.sim.fit.calibration import Speeds, calibration_trace
from tracekit.sim.twin import read_twin

COST = {"by_tokens": {1: 20, 128: 24, 1024: 100}, "per_1k_context": 0.2, "per_1k_context_short_prefill": 0.2}


def arrivals(count, rate, prompts=(50, 1500)):
    random = np.random.default_rng(0)
    return pl.DataFrame(
        {
            "arrival_ns": np.cumsum(random.exponential(1e9 / rate, count)).astype(int),
            "input_tokens": random.integers(*prompts, count),
            "output_tokens": random.integers(20, 120, count),
        }
    )


@pytest.fixture
def refit(tmp_path, twin_file):
    def run(trace, said=None, **engine):
        folder = tracekit.replay(trace, twin=twin_file(step_ms=COST, **engine), output=tmp_path / "run").path
        info = json.loads((folder / "run.json").read_text())
        info["target"]["engine"] = said or {}
        (folder / "run.json").write_text(json.dumps(info))
        return read_twin(tracekit.fit(folder, output=tmp_path / "fitted.json"))

    return run


@pytest.mark.parametrize(("prefill_first", "step_tokens", "lag"), [(False, 512, 1), (False, 700, 0), (True, 2048, 0)])
def test_the_policy_the_delay_and_the_step_time_are_found(refit, prefill_first, step_tokens, lag):
    known = {"prefill_first": prefill_first, "step_tokens": step_tokens, "admit_lag_steps": lag}
    twin = refit(arrivals(200, 4), delay_ms=12, **known)
    engine = twin.engine
    assert {name: getattr(engine, name) for name in known} == pytest.approx(known, rel=0.04)
    assert engine.delay_ms == pytest.approx(12, abs=2)
    assert engine.step_ms.step_ns(8, 6000) == pytest.approx(21.42e6, rel=0.01)
    assert engine.step_ms.step_ns(0, 0, 1, 500, 125_000) == pytest.approx(55.6e6, rel=0.05)
    assert (engine.batch_size, engine.cache_tokens) == (None, None)
    assert all(abs(error) < 0.06 for error in twin.backtest.errors.values())


def test_a_batch_limit_is_found_from_the_waits(refit):
    engine = refit(arrivals(100, 6), batch_size=7).engine
    assert (engine.batch_size, engine.cache_tokens) == (7, None)


def test_a_full_kv_cache_is_not_taken_for_a_batch_limit(refit):
    engine = refit(arrivals(100, 6), cache_tokens=6000).engine
    assert engine.batch_size is None
    assert engine.cache_tokens == pytest.approx(6000, rel=0.05)


def test_the_kv_size_is_found_from_the_turns_that_miss(refit):
    first = arrivals(100, 1, (900, 1100)).with_columns(id=pl.int_range(100), parents=pl.lit([], pl.List(pl.Int64)))
    second = first.with_columns(
        pl.col("id") + 100,
        pl.col("input_tokens") + 200,
        parents=pl.concat_list("id"),
        think_ns=pl.col("id") % 40 * 10**9,
    )
    engine = refit(pl.concat([first, second], how="diagonal"), cache_tokens=30_000).engine
    assert engine.cache_tokens == pytest.approx(30_000, rel=0.2)


def test_what_the_server_says_is_kept_and_what_is_not_modelled_is_named(refit):
    twin = refit(arrivals(30, 2), {"kv_tokens": 50_000, "speculative": True})
    assert (twin.engine.cache_tokens, twin.sources["cache_tokens"]) == (50_000, "server")
    assert twin.not_modelled == ["speculative decoding"]


def test_too_little_to_learn_from_is_refused(refit, tmp_path):
    with pytest.raises(InputError, match="Too little to fit: 3 streamed replies"):
        refit(arrivals(3, 1))
    assert not (tmp_path / "fitted.json").exists()


@pytest.mark.parametrize("speeds", [Speeds(0.005, 2e-5, 131_072), Speeds(0.05, 7e-3, 2048), Speeds(1e-5, 1e-6, 512)])
def test_the_calibration_fits_the_servers_context_and_ends_in_a_burst(speeds):
    trace = calibration_trace(speeds)
    assert (trace["input_tokens"] + trace["output_tokens"]).max() < speeds.context_tokens
    assert (trace["arrival_ns"] == trace["arrival_ns"].max()).sum() == 300
    assert len(tracekit.read_trace(trace)) == len(trace)
