import numpy as np
import polars as pl
import pytest

import tracekit
from testbed import queues
from testbed.plants import traffic
from testbed.ticking import serve, share_on_right_replica
from tracekit.analysis.steps.find import find_steps


def found(tmp_path, served, **columns):
    folder = queues.write_run(tmp_path / "run", served.requests.with_columns(**columns), served.chunks)
    return find_steps(tracekit.load_run(folder))


@pytest.mark.parametrize(("router", "rate"), [("round robin", 10), ("random", 40)])
@pytest.mark.parametrize("prefill_first", [False, True])
def test_eight_replicas_are_told_apart(tmp_path, router, rate, prefill_first):
    rng = np.random.default_rng(3)
    load = traffic(rng, rate, 500, 80, seconds=6)
    replica = rng.integers(0, 8, load.height) if router == "random" else np.arange(load.height) % 8
    served = serve(load, replica=replica, prefill_first=prefill_first)
    steps = found(tmp_path, served)
    assert len(steps.replicas) == 8
    assert share_on_right_replica(steps.requests["replica"], served.replica) >= 0.98


@pytest.mark.parametrize(
    ("rate", "engine"),
    [(40, {"prefill_speed": 1e5}), (5, {"jitter_ms": 12}), (8, {"cache_tokens": 5000})],
    ids=["a batch that takes long to write", "jitter", "preemptions"],
)
def test_one_engine_stays_one(tmp_path, rate, engine):
    served = serve(traffic(np.random.default_rng(2), rate, 500, 100, seconds=8), **engine)
    assert [replica.name for replica in found(tmp_path, served).replicas] == ["0"]


def test_streams_that_never_tick_together_show_no_steps(tmp_path):
    served = serve(traffic(np.random.default_rng(0), 10, 500, 100), jitter_ms=60)
    assert found(tmp_path, served).hidden


def test_an_idle_replica_is_known_by_its_cache(tmp_path):
    # Two sessions whose turns overlap, in an order that is not round robin, with both replicas idle in between.
    session = [0, 1, 1, 0, 1, 0, 0, 1]
    load = pl.DataFrame({"arrival_ns": [(4000 * (n // 2) + 310 * (n % 2)) * 10**6 for n in range(8)]})
    load = load.with_columns(input_tokens=900, output_tokens=80, cached_tokens=pl.Series([0, 0] + [850] * 6))
    served = serve(load, replica=np.array(session))
    steps = found(tmp_path, served, session=pl.Series(session).cast(pl.String))
    assert share_on_right_replica(steps.requests["replica"], served.replica) == 1


@pytest.mark.parametrize(("column", "source"), [("replica", "header"), ("url", "url")])
def test_a_header_or_url_names_the_replicas(tmp_path, column, source):
    load = traffic(np.random.default_rng(0), 6, 300, 50)
    served = serve(load, replica=np.arange(load.height) % 2)
    steps = found(tmp_path, served, **{column: "pod-" + pl.Series(served.replica)})
    assert (steps.replicas_from, steps.frame()["replica"].unique().sort().to_list()) == (source, ["pod-0", "pod-1"])
