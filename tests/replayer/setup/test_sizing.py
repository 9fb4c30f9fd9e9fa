import math

import polars as pl
import pytest

from tracekit.common.cores import cgroup_limit
from tracekit.replayer.options import ReplayOptions
from tracekit.replayer.setup import sizing
from tracekit.replayer.setup.survey import Survey
from tracekit.trace.read import Trace


def test_the_chunk_rate_is_that_of_the_peak_at_the_speed_asked_for():
    seconds = [*range(0, 1000, 100), *[505] * 99]
    trace = Trace(pl.DataFrame({"arrival_ns": [s * 10**9 for s in seconds], "input_tokens": 9, "output_tokens": 980}))

    def rate(**given):
        options = ReplayOptions(**given)
        return sizing.expected_chunks_per_s(Survey(trace, options), options, 1)

    assert (rate(), rate(speed="1000x"), rate(concurrency=8)) == (10_000, 10_900, 800)


@pytest.mark.parametrize(
    ("options", "chunks_per_s", "idle", "count", "warns"),
    [
        ({}, 5_000, 0, 1, False),
        ({}, 100_000, 15.5, 4, False),
        ({}, 100_000, 1.9, 2, True),
        ({"prefill_concurrency": 3}, 100_000, 16, 3, True),
        ({"workers": "1"}, 100_000, 16, 1, True),
        ({"workers": 8}, 5_000, 2, 8, False),
        ({"ray": "auto"}, 100_000, 0, 4, False),
    ],
)
def test_the_number_of_workers(monkeypatch, options, chunks_per_s, idle, count, warns):
    monkeypatch.setattr(sizing, "idle_cores", lambda: idle)
    said = []
    found = sizing.worker_count(ReplayOptions(**options), chunks_per_s, said.append, ["gpu-1"])
    assert (found, bool(said)) == (count, warns)


@pytest.mark.parametrize(("idle", "count"), [(2, 1), (3, 2), (16, 4)])
def test_a_server_on_this_machine_is_left_a_core(monkeypatch, idle, count):
    monkeypatch.setattr(sizing, "idle_cores", lambda: idle)
    assert sizing.worker_count(ReplayOptions(), 100_000, lambda _: None, ["127.0.0.1"]) == count


def test_a_containers_limit_is_the_lowest_above_it_in_either_version_of_cgroups(tmp_path):
    files = {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}
    files |= {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "100000"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    limits = [cgroup_limit(groups, tmp_path) for groups in ("0::/pod/app", "2:cpu,cpuacct:/docker/1", "0::/other")]
    assert limits == [2.5, 1.5, math.inf]
