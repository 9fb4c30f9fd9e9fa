import pytest

import tracekit
from tracekit.sim.twin import read_twin

pytestmark = pytest.mark.rig


def test_a_twin_of_one_run_predicts_another(engine_url, tmp_path):
    def trace(name, **options):
        return tracekit.record(tmp_path / f"{name}.parquet", duration="12s", output_tokens="40..80", **options)

    seen = trace("seen", workload="chat", rate=4, input_tokens="200..2500", seed=1)
    unseen = trace("unseen", workload="chat", rate=3, input_tokens="800..1600", turns=1, seed=2)
    fitted = tracekit.fit(
        tracekit.replay(seen, url=engine_url, output=tmp_path / "seen"), output=tmp_path / "twin.json"
    )
    twin = read_twin(fitted)
    assert twin.engine.prefill_first == (twin.server == "sglang")
    assert twin.sources["cache_tokens"] == "server"

    real = tracekit.replay(unseen, url=engine_url, output=tmp_path / "real").figures
    predicted = tracekit.replay(unseen, twin=fitted, output=tmp_path / "predicted").figures
    # Wide, since the runs are short and the engine shares its cores. benchmarks/twin_rig.py measures the errors.
    for latency, error in {"ttft_ms": 0.3, "tpot_ms": 0.15, "e2e_ms": 0.15}.items():
        assert predicted[latency]["p50"] == pytest.approx(real[latency]["p50"], rel=error)
    assert predicted["cache_hit_ratio"] == pytest.approx(real["cache_hit_ratio"], abs=0.03)
