import gzip
import json
from datetime import datetime, timedelta

import polars as pl
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tracekit
from tracekit import InputError
from tracekit.common.units import MS, SECOND
from tracekit.formats.ingest import source

CLEAN = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:58.2500000,4808,10
2023-11-16 23:59:59.0000000,12,1500
2023-11-17 00:00:01.5000000,7,3
"""
HEADER = "ts,prompt_tokens,completion_tokens"


def dated(*dates, separator=","):
    rows = zip(dates, ("4808", "12", "7"), ("10", "1500", "3"), strict=True)
    return "\n".join(separator.join(row) for row in (HEADER.split(","), *rows))


SPELLINGS = {
    "clean": CLEAN,
    "windows": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").rstrip().encode(),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "title and empty rows": "sep=;\nLoad, November;;\n\n" + CLEAN.replace(",", ";").replace("\n", "\n;;\n\n"),
    "other case": CLEAN.replace("TIMESTAMP", " Timestamp ").replace("ContextTokens", "context tokens"),
    "thousands": CLEAN.replace("4808", '"4,808"').replace("1500", "1 500"),
    "floats": CLEAN.replace("4808", "4808.0").replace("1500", "1.5e3"),
    "joined files": CLEAN.replace("\n2023-11-17", "\nTIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-17"),
    "zones": dated("2023-11-16T23:59:58.25Z", "2023-11-17T00:59:59+01:00", "2023-11-17 00:00:01.5 UTC"),
    "day first": dated("16.11.2023 23:59:58,25", "16.11.2023 23:59:59", "17.11.2023 00:00:01,5", separator=";"),
    "month first": dated("11/16/23 11:59:58.25 PM", "11/16/23 11:59:59 PM", "11/17/23 12:00:01.5 AM"),
    "month names": dated("16 Nov 2023 23:59:58.25", "16 Nov 2023 23:59:59", "17 Nov 2023 00:00:01.5"),
    "unix seconds": dated("1700179198.25", "1700179199", "1700179201.5"),
    "unix milliseconds": dated("1700179198250", "1700179199000", "1700179201500"),
    "unix nanoseconds": dated("1700179198250000001", "1700179199000000001", "1700179201500000001"),
    "decimal comma": dated("998,25", "999", "1.001,5", separator=";"),
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_of_a_table_gives_the_same_trace(imported, content):
    trace, _ = imported(content)
    rows = trace.select("arrival_ns", "input_tokens", "output_tokens").rows()
    assert rows == [(0, 4808, 10), (750 * MS, 12, 1500), (3250 * MS, 7, 3)]


FAULTS = {
    "row 2 has ts = '01/02/2024 10:00:00', which can be read in two ways. --time-format '%d/%m/%Y": dated(
        "01/02/2024 10:00:00", "01/02/2024 10:00:01", "02/02/2024 10:00:00"
    ),
    "row 4 has ts = '1.234', which can be read in two ways": dated("5", "45", "1.234", separator=";"),
    "row 2 has ts = '1.70018E\\+12', which is not a time": dated("1.70018E+12", "1.70018E+12", "1.70019E+12"),
    "a spreadsheet's days": dated("45246.76", "45246.77", "45246.78"),
    "row 3 has ts = '-1'": dated("0", "-1", "2"),
    "row 4 has ts = 'Total'": dated("0", "1", "Total"),
    "row 3 has no arrival time": dated("0", "NaN", "2"),
    "row 4 has ts = '9999-01-01 00:00:00'": dated("2024-01-01 00:00:00", "2024-01-01 00:00:01", "9999-01-01 00:00:00"),
    "times span .* --time-unit": dated("0", "1", "700000000"),
    "row 4 has prompt_tokens = '1.5'": f"{HEADER}\n\n0,1,1\n1,1.5,1",
    "row 2 has prompt_tokens = '99999999999'": f"{HEADER}\n0,99999999999,1",
    "row 2 has more values than the header": f"{HEADER}\n0,4,808,10",
    "row 3 or a later one has a quotation mark": f'{HEADER}\n0,1,1\n1,"2,2\n2,3,3\n',
    "two columns named 'ts'": f"{HEADER},ts\n0,1,1,5",
    "no column for arrival.*\nIts columns: when, prompt_tokens": "when,prompt_tokens\n0,1",
    "has no requests": HEADER,
    "is empty": "\n",
    "not UTF-8": f"{HEADER},tenant\n0,1,1,Café".encode("cp1252"),
    "is a workbook": b"PK\x03\x04rest",
    "cannot be read": gzip.compress(CLEAN.encode() * 99)[:-20],
    "cannot be read: ": b"PAR1 torn",
    "line 2 is not valid JSON": '{"ts": 0, "prompt_tokens": 1}\n{"ts": 1, "prom',
    "line 2 is not a JSON object": '{"ts": 0, "prompt_tokens": 1}\n7',
    "nests too deeply": "[" * 100_000,
}


@pytest.mark.parametrize(("message", "content"), FAULTS.items(), ids=range(len(FAULTS)))
def test_a_bad_or_ambiguous_file_is_named_with_its_cause(imported, tmp_path, message, content):
    with pytest.raises(InputError, match=f"0-log.*{message}"):
        imported(content)
    assert [path.name for path in tmp_path.iterdir()] == ["0-log"]


def test_time_format_settles_day_and_month(imported):
    content = dated("01/02/2024 10:00", "01/02/2024 10:01", "02/02/2024 10:00")
    assert imported(content, time_format="%d/%m/%Y %H:%M")[1].duration_s == 86_400


def test_a_late_row_settles_day_and_month_for_all_before_it(imported):
    rows = ["01/02/2024 10:00:00,1,1"] * 2000 + ["02/02/2024 10:00:00,1,1"] * 2000 + ["13/02/2024 10:00:00,1,1"]
    trace, _ = imported("\n".join([HEADER, *rows]))
    assert trace["arrival_ns"].unique().sort().to_list() == [0, 86_400 * SECOND, 12 * 86_400 * SECOND]


def test_a_quoted_value_may_run_over_many_lines(imported):
    trace, _ = imported(f'{HEADER},note\n0,1,1,"{"a line, of text" + chr(10) * 70_000}"\n2,5,6,x\n')
    assert trace["input_tokens"].to_list() == [1, 5]


def test_limits_on_a_line_and_on_unpacked_size(imported, monkeypatch):
    monkeypatch.setattr(source, "MAX_BODY_BYTES", 1 << 20)
    monkeypatch.setattr(source, "MAX_DECOMPRESSED_BYTES", 2 << 20)
    with pytest.raises(InputError, match="a line of over 1 MB"):
        imported(gzip.compress(b"a" * (4 << 20)))
    with pytest.raises(InputError, match="unpacks to over"):
        imported(gzip.compress(HEADER.encode() + b"\n" * (4 << 20)))


def test_named_columns_reach_into_json_and_parquet_alike(imported, tmp_path):
    records = [
        {"when": 1500, "use": {"in": 30, "out": 4}, "team": "b", "took": 250},
        {"when": 1000, "use": {"in": 10, "out": 2}, "team": "a", "took": 100},
    ]
    pl.DataFrame(records).write_parquet(tmp_path / "in.parquet")
    column = {"arrival": "when", "input_tokens": "use.in", "output": "use.out", "group": "team", "duration": "took"}
    for content in (records, json.dumps({"data": records}, indent=1), (tmp_path / "in.parquet").read_bytes()):
        trace, summary = imported(content, column=column, time_unit="ms")
        rows = trace.select("arrival_ns", "input_tokens", "output_tokens", "group", "duration_ns").rows()
        assert rows == [(0, 10, 2, "a", 100 * MS), (500 * MS, 30, 4, "b", 250 * MS)]
        assert summary.counts == {"rows out of order, sorted": 1}


def test_parquet_dates_and_durations_carry_their_own_unit(imported, tmp_path):
    times = [datetime(2024, 1, 1), datetime(2024, 1, 1, 0, 0, 2)]
    log = pl.DataFrame({"ts": times, "prompt_tokens": [1, 2], "took": [timedelta(milliseconds=5), None]})
    log.write_parquet(tmp_path / "in.parquet")
    trace, _ = imported((tmp_path / "in.parquet").read_bytes(), column=["duration=took"])
    assert trace.select("arrival_ns", "duration_ns", "output_tokens").rows() == [
        (0, 5 * MS, None),
        (2 * SECOND, None, None),
    ]


def test_a_session_waits_for_what_had_ended_and_odd_rows_are_counted(imported):
    trace, summary = imported(
        "request_id,ts,session_id,prompt_tokens,completion_tokens,latency_ms,status\n"
        "a,0,s,100,10,2000,200\n"
        "a,0,s,100,10,2000,200\n"
        "b,3,s,150,10,4000,success\n"
        "c,4,s,150,0,10,429\n"
        "d,5,s,160,5,500,503\n"
        "e,6,s,,,1,200\n"
        "f,9,,7,7,1,200\n"
    )
    assert trace.select("parents", "think_ns", "status").rows() == [
        ([], None, "ok"),
        ([0], 1 * SECOND, "ok"),
        ([0], 2 * SECOND, "rejected"),
        ([0], 3 * SECOND, "failed"),
        ([], None, "ok"),
    ]
    assert (summary.sessions, list(summary.counts.values())) == (2, [1, 1, 1, 1])


def test_without_durations_a_session_is_a_chain_with_unknown_think_times(imported):
    trace, _ = imported(f"{HEADER},session\n0,10,5,s\n0,20,5,s\n1,9,9,t\n2,40,5,s")
    assert trace.select("parents", "think_ns", "base").rows() == [
        ([], None, None),
        ([0], None, 0),
        ([], None, None),
        ([1], None, 1),
    ]


def test_burstgpt_failures_are_told_by_their_zeros(imported):
    trace, summary = imported(
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,GPT-4,9,1,10,API log\n6,GPT-4,9,0,9,API log\n8,ChatGPT,0,0,0,Conversation log"
    )
    assert (summary.formats, summary.duration_s) == (["burstgpt"], 3)
    assert trace["status"].to_list() == ["ok", "failed", "rejected"]


def test_dated_files_keep_their_offset_and_sessions_of_one_name_stay_apart(imported):
    trace, summary = imported(
        f"{HEADER},session\n1700000010,1,1,s\n1700000030,9,1,s",
        f"{HEADER},session\n1700000000,2,1,s\n1700000020,8,1,s",
        f"{HEADER}\n100,3,1\n105,4,1",
    )
    assert trace.select(pl.col("arrival_ns") // SECOND, "input_tokens", "parents").rows() == [
        (0, 2, []),
        (0, 3, []),
        (5, 4, []),
        (10, 1, []),
        (20, 8, [0]),
        (30, 9, [3]),
    ]
    assert summary.sessions == 4


def test_coarse_ticks_are_reported_and_spread_within_themselves(imported):
    content = "\n".join([HEADER, *(f"{tick},{row + 1},1" for row, tick in enumerate([0] * 50 + [3] * 50 + [9] * 50))])
    trace, summary = imported(content)
    assert trace["arrival_ns"].n_unique() == 3
    assert "ticks of 3 s" in str(summary)
    trace, _ = imported(content, spread=True)
    assert trace["arrival_ns"].n_unique() == 150
    assert trace["input_tokens"].to_list() == list(range(1, 151))
    assert (trace["arrival_ns"] // (3 * SECOND)).to_list() == [0] * 50 + [1] * 50 + [3] * 50


@pytest.mark.parametrize(
    "option",
    [
        {"format": "csv"},
        {"time_unit": "days"},
        {"column": ["arival=ts"]},
        {"column": ["session=absent"]},
        {"rate": float("nan")},
        {"block_size": 0},
        {"think_time": "-1s"},
        {"seed": -1},
        {"time_format": "%Q"},
    ],
    ids=str,
)
def test_an_odd_option_is_named(imported, option):
    with pytest.raises(InputError, match=f"--{next(iter(option)).replace('_', '-')}"):
        imported(CLEAN, **option)


def test_an_output_never_replaces_an_input_or_a_strangers_file(tmp_path):
    log, other = tmp_path / "log.csv", tmp_path / "other"
    log.write_text(CLEAN)
    other.write_text("mine")
    for output in (log, other):
        with pytest.raises(InputError):
            tracekit.import_trace(log, output, force=True)
    assert (log.read_text(), other.read_text()) == (CLEAN, "mine")


def test_the_command_prints_span_and_rate_and_keeps_text_as_text(cli, tmp_path):
    (tmp_path / "log.csv").write_text("when\x1b[2J,in,out\n0,1,1\n4000,2,2\n")
    assert "\x1b" not in cli("import", "log.csv", status=2).stderr
    columns = ("--column", "arrival=when2j", "--column", "input_tokens=in", "--column", "output_tokens=out")
    done = cli("import", "log.csv", *columns, "--time-unit", "ms")
    assert "span 4 s, 0.5 requests/s" in done.stderr
    assert "\x1b" not in done.stderr
    assert str(tmp_path) not in json.dumps(pl.read_parquet_metadata(tmp_path / "trace.parquet"))


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    micros=st.lists(st.integers(0, 10**13), min_size=1, max_size=6),
    form=st.sampled_from(["%Y-%m-%dT%H:%M:%S.%fZ", "%d.%m.%Y %H:%M:%S.%f", "%b %d %Y %I:%M:%S.%f %p", None]),
    separator=st.sampled_from(",;\t|"),
)
def test_times_survive_to_the_microsecond(imported, micros, form, separator):
    start = datetime(2024, 1, 1)
    times = [
        (start + timedelta(microseconds=us)).strftime(form)
        if form
        else f"{1_704_067_200 + us // 10**6}.{us % 10**6:06}"
        for us in micros
    ]
    trace, _ = imported("\n".join([f"ts{separator}input_tokens", *(f"{time}{separator}1" for time in times)]))
    assert trace["arrival_ns"].to_list() == [(us - min(micros)) * 1000 for us in sorted(micros)]
