import numpy as np
import polars as pl
import pytest
from scipy import stats

from tracekit.common.errors import InputError
from tracekit.content.cache import IdealCache
from tracekit.trace.history import blocks_of, conversation
from tracekit.trace.read import read_trace
from tracekit.workloads import PRESETS, generate, preset_text
from tracekit.workloads.distributions import Spread, counts, times

MS, SECOND = 10**6, 10**9


@pytest.fixture
def made(tmp_path):
    def make(text, **options):
        (path := tmp_path / "mine.toml").write_text(text, encoding="utf-8")
        return read_trace(generate(path, **options)[0])

    return make


@pytest.mark.parametrize("preset", PRESETS)
def test_a_presets_blocks_add_up_and_each_id_has_one_prefix(preset):
    rows = read_trace(generate(preset)[0])
    by_id = {row["id"]: row for row in rows.iter_rows(named=True)}
    meanings = {}
    for row in by_id.values():
        blocks = [block for message in conversation(row, by_id) for block in message["blocks"]]
        assert sum(block["tokens"] for block in blocks) == row["input_tokens"]
        for before, block in zip([None, *blocks], blocks, strict=False):
            assert meanings.setdefault(block["id"], (before, block["tokens"])) == (before, block["tokens"])
    assert rows.height >= 100


def test_the_default_is_short():
    rows = generate()[0]
    assert 100 <= rows.height <= 200
    assert rows["arrival_ns"].max() < 20 * SECOND


@pytest.mark.parametrize("seed", range(4))
def test_even_a_short_trace_has_the_rate_asked_for(seed):
    assert generate(rate=10, duration="15s", seed=seed)[0].height == pytest.approx(150, rel=0.05)


def test_long_context_sessions_grow_to_the_limit():
    context = pl.col("input_tokens") + pl.col("output_tokens")
    longest = generate("long-context")[0].group_by("session").agg(context.max())["input_tokens"]
    assert longest.is_between(146_500, 160_000).all()


def test_one_seed_gives_one_trace_and_another_shares_no_block():
    first, again, other = (generate("agent", seed=seed)[0] for seed in (1, 1, 2))
    assert first.equals(again)
    assert not set(blocks_of(first)["block"]) & set(blocks_of(other)["block"])


def test_a_copied_preset_gives_the_same_trace_even_if_saved_on_windows(tmp_path):
    (path := tmp_path / "mine.toml").write_text(preset_text("chat"), encoding="utf-8-sig", newline="\r\n")
    rows, origin = generate(path)
    assert rows.equals(generate("chat")[0])
    assert origin["workload"] == "mine.toml"
    assert str(tmp_path) not in str(origin)


TWO_TURNS = """
rate = 1
sessions = 1
service = { ttft = "100ms", tpot = "10ms" }
[[groups]]
name = "g"
turns = 2
message_tokens = 20
output_tokens = 11
think_time = "3s"
prefixes = [{ tokens = 50 }]
"""


def test_a_later_turn_arrives_after_the_nominal_reply_and_the_think_time(made):
    rows = made(TWO_TURNS)
    assert rows.select("arrival_ns", "parents", "think_ns", "base", "input_tokens").rows() == [
        (0, [], None, None, 70),
        (3200 * MS, [0], 3 * SECOND, 0, 101),
    ]
    assert [(m["role"], m["reply_to"]) for m in rows["added"][1]] == [("assistant", 0), ("user", None)]


def test_independent_turns_keep_their_history_and_wait_for_nothing(made):
    second = made(TWO_TURNS + 'pattern = "independent"').row(1, named=True)
    assert (second["arrival_ns"], second["parents"], second["think_ns"], second["base"]) == (3200 * MS, [], None, 0)
    assert second["added"][0]["reply_to"] is None


def test_subagents_fan_out_and_the_next_request_waits_for_them_all(made):
    rows = made(TWO_TURNS + 'subagents = { count = 2, tool_calls = 1, tool_time = "1s", output_tokens = 1 }')
    assert rows.select(pl.col("arrival_ns") // MS, "parents", "base").rows() == [
        (0, [], None),
        (200, [0], None),
        (200, [0], None),
        (1300, [1], 1),
        (1300, [2], 2),
        (4400, [0, 3, 4], 0),
    ]
    assert rows["session"].n_unique() == 1


def test_group_rates_add_up_to_the_whole_from_start_to_end(made):
    rows = made("""
        rate = 80
        duration = "200s"
        groups = [
          { name = "chat", share = 3, turns = "1..7", think_time = "5s+-3s" },
          { name = "api", share = 1, pattern = "independent", arrivals = "gamma", burstiness = 2 },
          { name = "agent", rate = 20, tool_calls = 3, subagents = { probability = 0.2 } },
        ]
    """)
    assert dict(rows["group"].value_counts().iter_rows()) == pytest.approx(
        {"chat": 12_000, "api": 4000, "agent": 4000}, rel=0.05
    )
    assert np.bincount(rows["arrival_ns"] // (20 * SECOND)) == pytest.approx([2000] * 10, rel=0.12)
    assert rows.filter(group="api")["parents"].list.len().max() == 0


def test_the_one_line_benchmark_has_exactly_what_it_asks_for():
    rows = generate(rate=50, duration="40s", turns=1, input_tokens=128, output_tokens="16")[0]
    assert rows.height == 2000
    assert rows.select("input_tokens", "output_tokens").unique().rows() == [(128, 16)]
    assert stats.kstest(np.diff(rows["arrival_ns"]) / SECOND, stats.expon(scale=0.02).cdf).pvalue > 0.01


def test_sessions_are_whole_and_come_at_the_rate():
    rows = generate(sessions=500, turns=3, rate=3)[0]
    assert rows["session"].value_counts()["count"].to_list() == [3] * 500
    assert rows["arrival_ns"].max() / SECOND == pytest.approx(500, rel=0.03)


def test_sessions_with_a_duration_start_within_it():
    starts = generate(sessions=300, duration="5s")[0].filter(pl.col("base").is_null())["arrival_ns"]
    assert len(starts) == 300
    assert 4.5 * SECOND < starts.max() <= 5 * SECOND
    assert generate(sessions=300, duration="5s", rate=10, turns=1)[0].height == 50


STAGES = """
stages = [{ duration = "2s", rate = 10 }, { duration = "2s", rate = 0, ramp_to = 40 }]
groups = [{ name = "g", arrivals = "constant" }]
"""


@pytest.mark.parametrize(
    ("options", "window_s", "expected"),
    [({}, 1, [10, 10, 10, 30]), ({"rate": 30}, 1, [20, 20, 20, 60]), ({"duration": "8s"}, 2, [20, 20, 20, 60])],
)
def test_options_stretch_stages_and_keep_their_shape(made, options, window_s, expected):
    assert np.bincount(made(STAGES, **options)["arrival_ns"] // (window_s * SECOND)).tolist() == expected


def test_prefixes_are_picked_by_popularity(made):
    rows = made(TWO_TURNS.replace("tokens = 50", "tokens = 50, count = 3, skew = 1"), sessions=5500, turns=1)
    picks = blocks_of(rows).filter(role="system")["block"].value_counts(sort=True)["count"]
    assert stats.chisquare(picks, [3000, 1500, 1000]).pvalue > 0.01
    assert IdealCache().hit_tokens(rows).sum() == (5500 - 3) * 50


@pytest.mark.parametrize(
    ("given", "mean", "sd"),
    [
        (7, 7, 0),
        (2.5, 2.5, 0.5),
        ("1..3", 2, (2 / 3) ** 0.5),
        ("500+-200", 500, 200),
        (Spread(500, 50, "normal"), 500, 50),
        (Spread(500, shape="exponential"), 500, 500),
        (Spread(values=[10, 20], weights=[9, 1]), 11, 3),
    ],
)
def test_distributions_have_the_stated_mean_and_spread(given, mean, sd):
    drawn = counts(given, "key")(np.random.default_rng(0), 50_000)
    assert (drawn.mean(), drawn.std()) == pytest.approx((mean, sd), rel=0.02)


def test_times_take_units_and_bounds():
    drawn = times(Spread("2s", "2s", min="500ms", max=3), "key")(np.random.default_rng(0), 1000)
    assert (drawn.min(), drawn.max()) == (500 * MS, 3 * SECOND)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("turns = 2", "turn = 2", r"groups\[0\].*`turn`"),
        ("turns = 2", "turns = 0", r"groups\[0\]: turns: .*out of range"),
        ("turns = 2", "turns = nan", "turns"),
        ("turns = 2", "turns = true", r"groups\[0\].turns"),
        ("turns = 2", 'turns = "9..1"', "turns: .*backwards"),
        ("turns = 2", "turns = { mean = 3 }", "turns: give mean and sd"),
        ("turns = 2", "turns = 19_000_000", "limit"),
        ("turns = 2", "context_limit = 30", "context_limit"),
        ("turns = 2", "burstiness = 2", "burstiness"),
        ("turns = 2", "turns = ", "line 7"),
        ('"3s"', '"soon"', "think_time: 'soon' is not a time"),
        ("turns = 2", 'turns = 2\ntool_calls = 9\ntool_time = "3000d"', "10 years"),
        ("tokens = 50", "tokens = -1", r"prefixes\[0\]: tokens"),
        ("rate = 1", "", "'g' has no rate"),
        ("rate = 1", "rate = 0", "every rate is 0"),
        ("rate = 1", "rate = inf", "rate"),
        ("sessions = 1", "", "--duration or --sessions"),
    ],
)
def test_a_mistake_names_its_file_and_key(made, old, new, named):
    with pytest.raises(InputError, match=f"mine.toml.*{named}"):
        made(TWO_TURNS.replace(old, new))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"rate": float("nan")}, "--rate"),
        ({"rate": 1e9}, "limit"),
        ({"rate": 1e-6}, "no request"),
        ({"sessions": 0}, "--sessions"),
        ({"duration": "-1s"}, "--duration"),
        ({"input_tokens": "lots"}, "--input-tokens"),
        ({"workload": "chatt"}, "presets chat, agent"),
    ],
)
def test_a_bad_option_is_named(options, named):
    with pytest.raises(InputError, match=named):
        generate(**options)
