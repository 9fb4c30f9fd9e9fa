import json
from functools import partial

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracekit
from tracekit.common.errors import InputError
from tracekit.content.cache import IdealCache
from tracekit.content.filler import Filler
from tracekit.content.render import Block, BlockRenderer, Salts, Template, TraceMessage
from tracekit.content.reshape import cuts
from tracekit.content.reshape.copies import lap_parts, scale
from tracekit.content.reshape.merging import joined, merge
from tracekit.trace.history import blocks_of, conversation
from tracekit.trace.outline import filled
from tracekit.trace.read import Trace, read_trace
from tracekit.trace.validate import DTYPES
from tracekit.wire.apis import APIS
from tracekit.workloads import generate

SECOND = 10**9
RENDERER = BlockRenderer(APIS["chat"], Template(1.1, 7, 5, 4), Filler(), Salts("salt", "salt"))


def frame(rows):
    return read_trace(pl.DataFrame(rows, {name: DTYPES[name] for name in DTYPES if any(name in row for row in rows)}))


def blocks(role, *ids, reply_to=None):
    return {"role": role, "blocks": [{"id": block, "tokens": 20} for block in ids], "reply_to": reply_to}


def text(role, content, reply_to=None):
    return {"role": role, "json": json.dumps({"role": role, "content": content}), "reply_to": reply_to}


def prompts(rows):
    """Each row's messages as they go on the wire."""
    by_id, rendered = {row["id"]: row for row in rows.iter_rows(named=True)}, []
    for row in by_id.values():
        if row["options"] is not None:
            rendered.append([message["json"].encode() for message in conversation(row, by_id)])
            continue
        link = None
        for message in conversation(row, by_id):
            parts = message["blocks"] and [Block(**block) for block in message["blocks"]]
            link = RENDERER.extend(link, TraceMessage(message["role"], message["json"], parts))
        rendered.append([data for _, data in RENDERER.messages(link)])
    return rendered


def hit_ratio(rows):
    return IdealCache().hit_tokens(rows).sum() / rows["input_tokens"].sum()


@st.composite
def traces(draw, label):
    """Branching sessions with blocks, text or only lengths. `ttft_ns` tells the rows apart as their ids change."""
    rows, sizes, kinds = [], {}, draw(st.lists(st.sampled_from([blocks, text, None]), min_size=3, max_size=3))
    for number, arrival in enumerate(sorted(draw(st.lists(st.integers(0, 9), min_size=1, max_size=10)))):
        session = draw(st.integers(0, 2))
        make, earlier = kinds[session], [row["id"] for row in rows if row["session"] == str(session)]
        row = {
            "id": number - 100 * arrival,
            "arrival_ns": arrival * SECOND,
            "session": str(session),
            "ttft_ns": label + number,
        }
        row |= {"input_tokens": 50 * (number + 1), "output_tokens": 5, "group": draw(st.sampled_from("ab"))}
        row["parents"] = draw(st.lists(st.sampled_from(earlier), unique=True, max_size=2)) if earlier else []
        if make:
            base = draw(st.sampled_from([None, *earlier]))
            keep = None if base is None else draw(st.none() | st.integers(0, sizes[base]))
            word = (lambda n: f"text {n}") if make is text else int
            first = make("system", word(1)) if base is None else make("assistant", word(-label - number), reply_to=base)
            sizes[row["id"]] = 2 + (sizes.get(base, 0) if keep is None else keep)
            row |= {"base": base, "keep": keep, "added": [first, make("user", word(label + number))]}
            row["options"] = "{}" if make is text else None
        rows.append(row)
    return frame(rows)


STEPS = [
    lambda rows: cuts.window(rows, 4 * SECOND, 8 * SECOND, SECOND),
    lambda rows: cuts.keep(rows, pl.col("group") == "a"),
    lambda rows: cuts.sample(rows, 0.6),
    lambda rows: cuts.cap_gaps(rows, 0),
]


@settings(max_examples=40)
@given(traces(100), traces(200), st.lists(st.sampled_from(STEPS), min_size=1, max_size=3))
def test_every_row_renders_the_same_bytes_after_merging_slicing_and_sampling(first, second, steps):
    expected = dict(zip([*first["ttft_ns"], *second["ttft_ns"]], prompts(first) + prompts(second), strict=True))
    rows = merge([first, second])
    assert rows.height == len(expected)
    for step in [lambda rows: rows, *steps]:
        if (rows := step(rows)).is_empty():
            break
        assert read_trace(rows).equals(rows)
        assert prompts(rows) == [expected[label] for label in rows["ttft_ns"]]


@settings(max_examples=40)
@given(traces(100), st.lists(st.sampled_from([*STEPS[:2], STEPS[3], None]), max_size=3), st.integers(1, 4))
def test_cutting_an_outline_and_filling_it_in_batches_gives_the_same_rows(rows, steps, batch_rows):
    trace = Trace(rows)
    trace.batch_rows = batch_rows
    outline, fill = trace.outline(0, len(trace)), partial(filled, trace)
    for step in steps:
        rows = step(rows) if step else cuts.sample(rows, 0.6)
        outline = step(outline) if step else cuts.sample(outline, 0.6, fill=fill)
        if rows.is_empty():
            return
    assert pl.concat(fill(outline)).to_dicts() == rows.to_dicts()


@settings(max_examples=25)
@given(traces(100))
def test_scaling_keeps_every_original_and_no_copy_repeats_a_prompt(rows):
    scaled = scale(scale(rows, 2), 2)
    assert read_trace(scaled).equals(scaled)
    assert prompts(scaled.filter(~pl.col("session").str.contains("~"))) == prompts(rows)
    assert len({tuple(prompt) for prompt in prompts(scaled)}) == 4 * rows.height
    assert scaled["session"].n_unique() == 4 * rows["session"].n_unique()


def chain(*arrivals_s, **columns):
    rows = {"arrival_ns": [at * SECOND for at in arrivals_s], "input_tokens": 10, "output_tokens": 1}
    return read_trace(pl.DataFrame(rows | {"parents": [[], *([n] for n in range(len(arrivals_s) - 1))]} | columns))


def test_merging_keeps_ids_and_sessions_apart():
    merged = merge([chain(0, 2), chain(1, 3)])
    assert merged.select("id", "session", "parents").rows() == [
        (0, "1/0", []),
        (1, "2/0", []),
        (2, "1/0", [0]),
        (3, "2/0", [1]),
    ]


def test_a_window_starts_at_its_lead_in_which_is_not_measured():
    rows = cuts.window(chain(0, 8, 10, 12, 15), 10 * SECOND, 15 * SECOND, 3 * SECOND)
    assert rows.select(pl.col("arrival_ns") // SECOND, "measured", "parents").rows() == [
        (1, False, []),
        (3, True, [1]),
        (5, True, [2]),
    ]


def test_capping_gaps_shortens_the_think_time_that_spans_one():
    rows = cuts.cap_gaps(chain(0, 3, 103, 104, think_ns=[None, 2 * SECOND, 99 * SECOND, 0]), 5 * SECOND)
    assert rows.select(pl.col("arrival_ns", "think_ns") // SECOND).rows() == [(0, None), (3, 2), (8, 5), (9, 0)]


@pytest.fixture(scope="module")
def chat():
    return read_trace(generate(sessions=200, turns=3)[0])


@pytest.mark.parametrize("factor", [0.5, 2.5, 3])
def test_scale_has_that_many_whole_sessions_in_the_same_span(chat, factor):
    scaled = scale(chat, factor)
    assert scaled["session"].value_counts()["count"].to_list() == [3] * int(200 * factor)
    assert scaled["arrival_ns"].max() <= chat["arrival_ns"].max()
    assert scaled["arrival_ns"].is_unique().all()
    assert scaled.equals(scale(chat, factor))


def test_copies_share_the_system_prompts_and_nothing_else(chat):
    before, after = (
        dict(blocks_of(rows).group_by("role").agg(pl.n_unique("block")).iter_rows()) for rows in (chat, scale(chat, 3))
    )
    assert before == {"system": 3, "user": 600, "assistant": 400}
    assert after == {"system": 3, "user": 1800, "assistant": 1200}


def test_copies_do_not_repeat_a_conversation_that_two_users_had():
    opening, later = [blocks("system", 1), blocks("user", 2)], [blocks("assistant", 3), blocks("user", 4)]
    rows = [{"added": opening}, {"added": later, "base": 0}, {"added": opening}, {"added": later, "base": 2}]
    scaled = scale(frame([row | {"arrival_ns": n} for n, row in enumerate(rows)]), 2)
    assert blocks_of(scaled)["block"].n_unique() == 1 + 2 * 3


def test_scale_keeps_a_peak_and_the_end_of_a_lead_in():
    arrival = np.r_[np.arange(0, 3600, 2.0), np.arange(1200, 1500, 0.1)] * SECOND
    rows = read_trace(pl.DataFrame({"arrival_ns": arrival, "input_tokens": 9, "measured": arrival >= 600 * SECOND}))
    scaled = scale(rows, 4)
    assert scaled["arrival_ns"].is_between(1260 * SECOND, 1440 * SECOND).sum() == pytest.approx(4 * 1890, rel=0.03)
    assert (scaled["measured"] == (scaled["arrival_ns"] >= 600 * SECOND)).all()


def test_copies_of_text_differ_from_the_first_message_that_is_not_common():
    rows = []
    for user in (0, 2):
        opening = [text("system", "Be brief."), text("user", f"I am {user}.")]
        later = [text("assistant", "Hello.", user), text("user", "Bye.")]
        rows += [{"added": opening}, {"added": later, "base": user, "parents": [user]}]
    rows = frame([row | {"arrival_ns": n, "options": "{}"} for n, row in enumerate(rows)])
    copy = scale(rows, 2).filter(session="0~1")
    (system, question), (reply, last) = ([json.loads(m["json"])["content"] for m in added] for added in copy["added"])
    assert (system, reply, last) == ("Be brief.", "Hello.", "Bye.")
    assert question.endswith(" I am 0.")
    assert copy["added"][1][0]["reply_to"] == copy["id"][0]


def test_turns_that_are_only_linked_by_their_blocks_stay_together_and_private():
    # As in Mooncake: block 0 is everyone's, and a turn has all of the one before but its last, partial block.
    turns = [[0, 100 * user + 1, 100 * user + 2] for user in range(20)]
    turns += [[0, 100 * user + 1, 100 * user + 3, 100 * user + 4] for user in range(20)]
    rows = frame(
        [
            {"arrival_ns": n * SECOND, "input_tokens": 20 * len(ids), "added": [blocks("user", *ids)]}
            for n, ids in enumerate(turns)
        ]
    )
    for factor in (0.5, 2.5):
        scaled, users = scale(rows, factor), int(20 * factor)
        assert scaled.height == 2 * users
        assert blocks_of(scaled)["block"].n_unique() == 1 + 4 * users


def test_mooncake_keeps_its_hit_ratio_when_scaled(shared, tmp_path):
    source = shared / "data/mooncake/conversation_trace.jsonl"
    tracekit.import_trace(source, output=tmp_path / "trace.parquet")
    rows = read_trace(tmp_path / "trace.parquet")
    assert [hit_ratio(scale(rows, factor)) for factor in (0.5, 3)] == pytest.approx([0.3736] * 2, abs=0.015)


def test_each_lap_of_a_repeat_has_new_users():
    rows = joined(lap_parts(chain(0, 1, 2, input_tokens=[10, 20, 30]), 2))
    assert rows["arrival_ns"].to_list() == [n * SECOND for n in range(6)]
    assert rows["parents"].to_list() == [[], [0], [1], [], [3], [4]]
    assert IdealCache().hit_tokens(rows).to_list() == [0, 10, 20] * 2


def test_the_command_merges_filters_and_says_what_it_left_out(cli, tmp_path):
    chain(0, 1, 2, group="a", input_tokens=[10, 20, 900]).write_parquet(tmp_path / "a.parquet")
    chain(0, 1, group="b").write_parquet(tmp_path / "b.parquet")
    done = cli("transform", "a.parquet", "b.parquet", "--group", "a", "--max-context", 100, "--scale", "2x")
    assert "Left out 1 of 3 requests" in done.stderr
    assert sorted(read_trace(tmp_path / "transformed.parquet")["input_tokens"]) == [10, 10, 20, 20]
    assert "would replace the input" in cli("transform", "a.parquet", "-o", "a.parquet", "--force", status=2).stderr


@pytest.mark.parametrize("options", [{}, {"scale": "2.5x", "laps": 2}])
def test_merging_and_copying_a_batch_at_a_time_gives_what_memory_gives(chat, tmp_path, monkeypatch, options):
    turns = [
        {"id": 2 * user + turn, "arrival_ns": (user + turn * 7) * SECOND, "session": str(user), "options": "{}"}
        | ({"base": 2 * user, "parents": [2 * user]} if turn else {})
        | {
            "added": [
                text("assistant", "Yes", 2 * user) if turn else text("system", "Be kind"),
                text("user", str(user)),
            ]
        }
        for user in range(30)
        for turn in (0, 1)
    ]
    traces = [chat.head(100), frame(turns)]
    expected = joined(lap_parts(scale(merge(traces), 2.5), 2)) if options else merge(traces)
    monkeypatch.setattr("tracekit.trace.read._BATCH_ROWS", 64)
    assert read_trace(tracekit.transform(traces, tmp_path / "out.parquet", **options)).equals(expected)
    assert [file.name for file in tmp_path.iterdir()] == ["out.parquet"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"start": "1h"}, "runs from 0 ms to 2 s"),
        ({"start": "2s", "end": "1s"}, "--to"),
        ({"lead_in": "1s"}, "--from"),
        ({"group": "b"}, "groups are: 'a'"),
        ({"sample": "150%"}, "--sample"),
        ({"scale": "nan"}, "--scale"),
        ({"scale": "1e9"}, "--scale: the limit"),
        ({"laps": 0}, "--laps"),
        ({"max_context": 5}, "shortest has 11"),
    ],
)
def test_a_bad_option_is_named_and_nothing_is_written(tmp_path, options, named):
    with pytest.raises(InputError, match=named):
        tracekit.transform(chain(0, 1, 2, group="a"), tmp_path / "out.parquet", **options)
    assert not list(tmp_path.iterdir())


def test_a_window_read_in_batches_is_the_window_of_the_whole_trace(tmp_path, monkeypatch):
    long = tracekit.record(tmp_path / "long.parquet", workload="agent", sessions=6)
    short = tracekit.record(tmp_path / "short.parquet", sessions=1, turns=1)
    whole = tracekit.read_trace(long)
    start_ns, end_ns = (whole["arrival_ns"][whole.height * third // 3] for third in (1, 2))
    monkeypatch.setattr("tracekit.trace.read._BATCH_ROWS", 7)
    times = {"start": start_ns / 1e9, "end": end_ns / 1e9}
    sliced = tracekit.read_trace(tracekit.transform(long, tmp_path / "sliced.parquet", **times))
    assert sliced.equals(cuts.window(whole, start_ns, end_ns))
    merged = tracekit.read_trace(tracekit.transform([long, short], tmp_path / "merged.parquet", **times))
    assert merged["input_tokens"].equals(sliced["input_tokens"])
