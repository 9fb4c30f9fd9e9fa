"""Causes planted on real engines. benchmarks/explain_causes.py plants many more."""

import pytest

import tracekit
from testbed.plants import RIGHT_CAUSES, Setup, plant, started, step_scores

pytestmark = [pytest.mark.rig, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def rig(request, shared, tmp_path_factory):
    with started(Setup(request.param, tight=True), tmp_path_factory.mktemp("engine") / "steps.csv") as running:
        yield running


@pytest.mark.parametrize("name", ["calm", "stopped_process", "low_batch_limit", "small_kv_cache", "cold_cache"])
def test_the_planted_cause_is_named_first(rig, name, tmp_path):
    run = plant(rig, name, 1, tmp_path / "run")
    causes = tracekit.explain(run).figures["causes"]
    assert (causes[0]["cause"] if causes else None) in RIGHT_CAUSES[name]
    scores = step_scores(run, run.with_suffix(".csv"))
    assert scores["right_steps"] >= 0.9 * scores["steps"]  # a busy machine holds some chunks back
    assert scores["found_prefill"] == pytest.approx(scores["true_prefill"], rel=0.1)
