import json
import os
import shutil
import subprocess

import msgspec
import numpy as np
import polars as pl
import pytest

import tracekit
from tracekit.analysis.inspect.view import tree_text, workload_view
from tracekit.analysis.render.view import to_text
from tracekit.common.errors import InputError
from tracekit.content.describe.figures import TraceFigures
from tracekit.trace.write import write_trace
from tracekit.workloads import generate

SECOND = 10**9
HOSTILE = "</script><b>[red]\x1b[2J"


def two_chats(**columns):
    """Two conversations that take turns. Each second prompt holds the first, of 100 tokens, and its reply."""
    rows = {
        "arrival_ns": [0, 1 * SECOND, 2 * SECOND, 4 * SECOND],
        "session": ["a", "b", "a", "b"],
        "parents": [[], [], [0], [1]],
        "think_ns": [None, None, SECOND, 2 * SECOND],
        "input_tokens": [100, 100, 400, 400],
        "output_tokens": [10, 20, 30, None],
    }
    return pl.DataFrame(rows | columns)


def test_the_figures_of_a_small_trace(cli, tmp_path):
    two_chats(group=["x", "y", "x", "y"]).write_parquet(tmp_path / "t.parquet")
    figures = json.loads(cli("inspect", "t.parquet", "--json").stdout)
    names = ("requests", "sessions", "duration_s", "input_tokens", "output_tokens", "ideal_hit_ratio")
    assert [figures[name] for name in names] == [4, 2, 4.0, 1000, 60, 0.23]
    assert (figures["unknown_output_tokens"], figures["recorded_hit_ratio"]) == (1, None)
    assert figures["burstiness"] == pytest.approx(3**0.5 / 4)
    assert (figures["think_ms"]["mean"], figures["turns"]["max"]) == (1500, 2)
    assert figures["rate_over_time"]["requests_per_s"] == [1, 1, 1, 1]
    assert [(group["name"], group["output_tokens"]) for group in figures["groups"]] == [("x", 40), ("y", 20)]
    # a's 110 tokens have to outlast b's 120, and b's have to outlast a's 400.
    assert figures["cache"]["tokens_for_share_of_ideal"] == {"50%": 405, "90%": 497, "99%": 518}
    assert [tuple(point.values()) for point in figures["cache"]["lru"]] == [(256, 0.11), (512, 0.222), (1024, 0.23)]


def test_a_lead_in_fills_the_cache_and_is_not_in_the_hit_ratio():
    figures = tracekit.inspect(two_chats(measured=[False, False, True, True]))
    assert (figures["lead_in_requests"], figures["ideal_hit_ratio"]) == (2, 230 / 800)


def test_a_rejected_request_leaves_nothing_in_the_cache():
    figures = tracekit.inspect(two_chats(status=["rejected", "ok", "ok", "ok"]))
    assert figures["not_replayed"] == 1
    assert figures["cache"]["lru"][-1]["hit_ratio"] == 120 / 900


def test_an_ample_cache_has_the_ideal_hit_ratio_however_the_trace_is_batched(monkeypatch):
    rows = generate("agent", sessions=30)[0]
    whole = tracekit.inspect(rows)
    assert whole["cache"]["lru"][-1]["hit_ratio"] == whole["ideal_hit_ratio"] > 0.8
    monkeypatch.setattr("tracekit.trace.read._BATCH_ROWS", 256)
    assert tracekit.inspect(rows)["cache"] == whole["cache"]


def test_inspect_and_the_report_of_a_replay_agree_on_both_hit_ratios(sim_url, tmp_path):
    trace = two_chats(output_tokens=[10, 20, 30, 5], cached_tokens=[None, None, 100, None])
    report = tracekit.replay(trace, output=tmp_path / "run", url=sim_url, speed=100).figures
    for figures in (tracekit.inspect(trace), report):
        assert (figures["ideal_hit_ratio"], figures["recorded_hit_ratio"]) == (0.23, 0.1)


def test_the_peak_is_named_as_from_and_to_take_it():
    arrivals = np.r_[np.arange(0, 3000, 10), 1210 + np.arange(30)] * SECOND
    figures = tracekit.inspect(pl.DataFrame({"arrival_ns": np.sort(arrivals), "input_tokens": 9, "output_tokens": 1}))
    assert "The peak is 0.600/s, from 20m to 21m." in to_text(workload_view(figures))


def test_arrivals_a_nanosecond_apart_come_at_once():
    figures = tracekit.inspect(pl.DataFrame({"arrival_ns": range(60), "input_tokens": 9, "output_tokens": 1}))
    assert "over 59 ns" in to_text(workload_view(figures)) and "arrives at once" in to_text(workload_view(figures))


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}, 131072),
        ({"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, 70272),
        (
            {
                "text_config": {
                    "layer_types": ["sliding_attention", "full_attention"],
                    "num_attention_heads": 8,
                    "head_dim": 64,
                }
            },
            2048,
        ),
    ],
)
def test_a_models_shape_gives_the_bytes_of_a_token(tmp_path, config, size):
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    assert tracekit.inspect(two_chats(), kv_shape=tmp_path)["cache"]["bytes_per_token"] == size


def test_cache_sizes_are_given_in_bytes_for_a_shape(tmp_path):
    assert "497 tokens (62.1 MiB)" in to_text(workload_view(tracekit.inspect(two_chats(), kv_shape="32x8x128")))
    (tmp_path / "config.json").write_text("{}")
    for shape in ("32x8", "0x8x128", tmp_path):
        with pytest.raises(InputError, match="--kv-shape"):
            tracekit.inspect(two_chats(), kv_shape=shape)


def test_the_json_has_the_keys_and_types_that_are_declared():
    figures = json.loads(json.dumps(tracekit.inspect(two_chats(group=["x", "y", "x", "y"]))))
    assert msgspec.convert(figures, TraceFigures) == figures


def test_a_chain_of_100_000_turns_is_described():
    turn = np.arange(100_000)
    rows = pl.DataFrame({"arrival_ns": turn, "input_tokens": 10 * (turn + 1), "output_tokens": 1})
    figures = tracekit.inspect(rows.with_columns(parents=pl.col("arrival_ns").shift()))
    assert (figures["sessions"], figures["cache"]["distinct_tokens"]) == (1, 1_000_000)


def with_text(*questions):
    system = {"role": "system", "json": json.dumps({"role": "system", "content": "Answer with care. " * 50})}
    added = [[system, {"role": "user", "json": json.dumps({"role": "user", "content": text})}] for text in questions]
    return pl.DataFrame({"arrival_ns": range(len(added)), "added": added, "options": "{}", "input_tokens": 230})


def test_recorded_text_is_compared_for_its_hit_ratio():
    figures = tracekit.inspect(with_text("What is rain?", "Why is it dark?"))
    assert figures["content"] == {"text": 2}
    assert figures["ideal_hit_ratio"] == pytest.approx(222 / 460, abs=0.01)


def test_unknown_lengths_give_unknown_figures():
    figures = tracekit.inspect(with_text("Hi").drop("input_tokens"))
    assert [figures[name] for name in ("input_tokens", "ideal_hit_ratio", "requests_per_s")] == [None] * 3


def test_a_session_is_a_tree_in_which_only_subagents_go_deeper():
    rows = pl.DataFrame(
        {
            "arrival_ns": [n * SECOND for n in range(5)],
            "parents": [[], [0], [0], [1], [0, 2, 3]],
            "think_ns": [None, 0, 0, 0, SECOND // 2],
            "input_tokens": [100, 20, 30, 40, 200],
            "output_tokens": 5,
        }
    )
    assert tree_text(tracekit.inspect(rows, session="0")["tree"]).splitlines() == [
        "     0.000 s  ● #0  100 in, 5 out",
        "     1.000 s  ├─● #1  20 in, 5 out",
        "     3.000 s  │ ● #3  40 in, 5 out",
        "     2.000 s  ├─● #2  30 in, 5 out",
        "     4.000 s  ● #4  200 in, 5 out  joins #0, #2, #3  after 500 ms",
    ]
    with pytest.raises(InputError, match=r"no session 'z'\. Its first are '0'"):
        tracekit.inspect(rows, session="z")


@pytest.fixture
def hostile(tmp_path):
    rows = with_text(HOSTILE, "a private question").with_columns(
        session=pl.lit(HOSTILE), group=pl.Series([HOSTILE, None]), model=pl.lit(HOSTILE)
    )
    write_trace(rows, tmp_path / "t.parquet", {})
    return tmp_path / "t.parquet"


def test_text_from_a_trace_stays_text_and_prompts_stay_out_of_the_page(cli, hostile):
    for done in (cli("inspect", hostile, "--html", "t.html"), cli("inspect", hostile, "--session", HOSTILE)):
        assert "<b>[red]\\x1b[2J" in done.stdout
        assert "\x1b" not in done.stdout + done.stderr
    page = hostile.with_name("t.html").read_text("utf-8")
    assert "</script><b>" not in page
    assert "private question" not in page


@pytest.mark.rig
def test_the_page_draws_its_charts_in_a_browser(hostile, tmp_path):
    tracekit.inspect(hostile, html=tmp_path / "t.html")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path / 'browser'}", "--virtual-time-budget=10000", "--dump-dom"]
    command = [shutil.which("chromium"), *flags, *["--no-sandbox"] * (os.geteuid() == 0), tmp_path / "t.html"]
    assert 'data-drawn="5"' in subprocess.run(command, capture_output=True, text=True, timeout=100).stdout
