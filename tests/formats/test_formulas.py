"""--column, --where and --rows, and the values of a log that cannot be right."""

import json

import polars as pl
import pytest

import tracekit
from tracekit import InputError

LINES = [
    {"at": 1, "message": {"role": "user"}},
    {"at": 2, "message": {"role": "assistant"}, "usage": {"input": 7, "read": 900}, "out": [{"n": 1}, {"n": 30}]},
    {"at": 3, "message": {"role": "assistant"}, "usage": {"input": 50}, "out": [{"n": 2}, {"n": 40}]},
]
COLUMNS = ["arrival=at", "input_tokens=usage.input + usage.read", "output_tokens=out[-1].n"]
WHERE = "message.role = 'assistant'"


def lengths(trace):
    return trace.select("input_tokens", "output_tokens").rows()


def as_json_strings(line):
    return {name: json.dumps(value) if name != "at" else value for name, value in line.items()}


@pytest.mark.parametrize("form", ["json", "json in strings", "csv", "parquet"])
def test_sums_lists_and_conditions_give_the_same_in_every_form(tmp_path, form):
    path, strings = tmp_path / "log", pl.DataFrame(map(as_json_strings, LINES))
    if form == "parquet":
        pl.DataFrame(LINES).write_parquet(path)
    elif form == "csv":
        strings.write_csv(path, separator=";")
    else:
        path.write_text("\n".join(map(json.dumps, LINES if form == "json" else strings.to_dicts())))
    summary = tracekit.import_trace(path, tmp_path / "t.parquet", column=COLUMNS, where=WHERE)
    assert lengths(tracekit.read_trace(summary)) == [(907, 30), (50, 40)]
    assert summary.counts["rows that --where leaves out"] == 1


def test_text_that_names_a_column_is_that_column_and_counts_are_added_as_numbers(imported):
    table = 'ts,a + b,a,b\n1,5,"1,500",200\n'
    assert imported(table, column=["input_tokens=a + b"])[0]["input_tokens"].to_list() == [5]
    assert imported(table, column=["input_tokens=b + a"])[0]["input_tokens"].to_list() == [1700]


@pytest.mark.parametrize("where", ["code = 200", "code = '200'", "code < 300 AND NOT retry", "lower(who) LIKE 'a%'"])
def test_a_condition_takes_cells_as_numbers_words_or_truth_values(imported, where):
    table = "ts,input_tokens,code,retry,who\n1,10,200,false,Ann\n2,20,500,TRUE,Bob\n"
    assert imported(table, where=where)[0]["input_tokens"].to_list() == [10]


def test_a_length_of_time_may_be_a_difference_on_another_clock(imported):
    trace, _ = imported("ts,input_tokens,began,ended\n1,5,500.25,502.5\n", column=["duration=ended - began"])
    assert trace["duration_ns"].to_list() == [2_250_000_000]


def test_rows_are_taken_from_nested_lists_and_reach_what_held_them(imported):
    days = [{"chats": [{"name": name, "calls": [{"ts": ts, "input_tokens": ts}]} for name, ts in [("a", 1), ("b", 2)]]}]
    trace, _ = imported(days, rows="chats.calls", column=["session=outer.name"])
    assert trace.select("session", "input_tokens").rows() == [("a", 1), ("b", 2)]
    with pytest.raises(InputError, match="--rows chats"):
        imported(days)


def test_a_prompt_is_sent_as_a_users_message_unless_it_is_only_a_name(imported):
    lines = [{"ts": 1, "prompt": "Say hello.", "input_tokens": 11}, {"ts": 2, "prompt": "faq-v2", "input_tokens": 900}]
    trace, _ = imported(lines)
    assert json.loads(trace["added"][0][0]["json"]) == {"role": "user", "content": "Say hello."}
    assert trace.select("input_tokens", pl.col("options").is_null()).rows() == [(11, False), (900, True)]


@pytest.mark.parametrize(
    ("usage", "prompt"),
    [
        ({"input_tokens": 7, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 93}, 1000),
        ({"inputTokens": 100, "cacheReadInputTokens": 900}, 1000),
        ({"prompt_tokens": 1000, "cache_read_input_tokens": 900}, 1000),
        ({"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 900}}, 1000),
    ],
)
def test_the_cache_is_added_only_to_counts_that_leave_it_out(imported, usage, prompt):
    trace, _ = imported([{"ts": 1, "usage": usage}])
    assert trace.select("input_tokens", "cached_tokens").rows() == [(prompt, 900)]


@pytest.mark.parametrize(
    ("message", "content", "options"),
    [
        ("row 2 has 900 cached.*input_tokens=input_tokens . cached", "ts,input_tokens,cached_tokens\n1,7,900\n", {}),
        (
            "leaves out the cache",
            [{"ts": 1, "u": {"input_tokens": 7, "cache_read_input_tokens": 900}}],
            {"column": ["input_tokens=u.input_tokens"]},
        ),
        ("row 3 repeats the request_id 'r1'", "ts,input_tokens,request_id\n1,7,r1\n2,7,r1\n", {}),
        ("end_time before ts", "ts,input_tokens,end_time\n1700000000,7,27536\n", {}),
        ("end_time over a day after ts", "ts,input_tokens,end_time\n5,7,1700000000\n", {}),
        ("lists count from 1", LINES, {"column": ["arrival=at", "input_tokens=out[0].n"]}),
        ("no row with a value", LINES, {"column": [*COLUMNS[:2], "output_tokens=out[1].m"], "where": WHERE}),
        ("has no column 'usage.input . usag.read'", LINES, {"column": ["arrival=at", "input=usage.input + usag.read"]}),
        ("no column that --where", LINES, {"column": COLUMNS, "where": "message.role = assistant"}),
        ("no row that --where picks", LINES, {"column": COLUMNS, "where": "at > 9"}),
        ("neither true nor false", LINES, {"column": COLUMNS, "where": "at + 1"}),
        ("no list of objects at --rows calls", LINES, {"rows": "calls"}),
    ],
)
def test_what_cannot_be_right_stops_the_import_with_its_cause(imported, message, content, options):
    with pytest.raises(InputError, match=message):
        imported(content, **options)


def test_rows_that_a_gateway_answered_itself_are_no_load(imported):
    trace, summary = imported("ts,input_tokens,cache_hit\n1,10,False\n2,20,True\n3,30,\n")
    assert trace["input_tokens"].to_list() == [10, 30]
    assert summary.counts["rows that a gateway answered from its own cache, left out"] == 1


@pytest.mark.parametrize(
    ("times", "format", "span_s"),
    [
        ([0, 2500], "mooncake", 2.5),
        ([0.5, 3.0], "log", 2.5),
        (["2026-01-01 10:00:00", "2026-01-01 10:00:02"], "log", 2),
    ],
)
def test_mooncakes_names_mean_milliseconds_only_with_its_types(imported, times, format, span_s):
    _, summary = imported([{"timestamp": at, "input_length": 9, "output_length": 1} for at in times])
    assert (summary.formats, summary.duration_s) == ([format], span_s)


def test_empty_rows_and_a_row_of_totals_are_no_requests_even_where_a_field_is_a_constant(imported):
    table = "ts,input_tokens\n1,10\n\n2,20\n,\n3,30\n4,40\n5,50\n15,150\n"
    trace, _ = imported(table, column=["model='m'"])
    assert trace.select("input_tokens", "model").rows() == [(tokens, "m") for tokens in (10, 20, 30, 40, 50)]
