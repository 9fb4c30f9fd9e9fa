import datetime
import json
import random

import polars as pl
import pyarrow.parquet as pq
import pytest

from tracekit.common.errors import InputError
from tracekit.content.cache import IdealCache
from tracekit.trace import read
from tracekit.trace.read import Trace, read_trace
from tracekit.trace.schema import COLUMNS
from tracekit.trace.write import write_trace


def frame(**columns):
    return pl.DataFrame({"arrival_ns": [0, 10, 20], "input_tokens": [20, 50, 90], "output_tokens": 5} | columns)


def test_three_columns_in_any_order_and_width_are_a_trace():
    rows = read_trace(frame(arrival_ns=pl.Series([20, 0, 10], dtype=pl.UInt8), input_tokens=[1.0, 2.0, 3.0]))
    assert rows.columns == COLUMNS.names
    assert rows.select("id", "arrival_ns", "interarrival_ns", "input_tokens", "session").rows() == [
        (1, 0, 0, 2, "1"),
        (2, 10, 10, 3, "2"),
        (0, 20, 10, 1, "0"),
    ]


def test_interarrival_times_are_read_only_where_arrivals_are_absent():
    gaps = [None, datetime.timedelta(seconds=1), datetime.timedelta(seconds=2)]
    assert read_trace(frame(interarrival_ns=gaps))["arrival_ns"].to_list() == [0, 10, 20]
    assert read_trace(frame(interarrival_ns=gaps).drop("arrival_ns"))["arrival_ns"].to_list() == [0, 10**9, 3 * 10**9]


def test_a_request_continues_its_first_parent_when_long_enough_to_hold_it():
    rows = read_trace(frame(parents=[[], [0], [1, 0]], input_tokens=[20, 50, 54]))
    assert rows.select("base", "session").rows() == [(None, "0"), (0, "0"), (None, "0")]
    reply, question = rows["added"][1]
    assert (reply["role"], reply["reply_to"], reply["blocks"][0]["tokens"]) == ("assistant", 0, 5)
    assert (question["role"], question["blocks"][0]["tokens"]) == ("user", 25)
    assert IdealCache().hit_tokens(rows).to_list() == [0, 20, 0]
    assert IdealCache(holds_replies=True).hit_tokens(rows).to_list() == [0, 25, 0]


def test_sessions_that_wait_for_one_another_are_one_family():
    assert Trace(frame(session=["a", "b", "c"], parents=[[], [], [0]])).families.tolist() == [0, 1, 0]


def test_batches_add_up_to_the_whole(monkeypatch):
    monkeypatch.setattr(read, "_BATCH_ROWS", 2)
    trace = Trace(frame(parents=[None, 0, 1]))
    assert pl.concat(trace.batches()).equals(trace.frame())


def test_a_chain_of_100_000_turns_opens():
    turn = pl.int_range(100_000)
    rows = read_trace(
        pl.select(
            arrival_ns=turn, input_tokens=10 + 2 * turn, output_tokens=1, parents=pl.when(turn > 0).then(turn - 1)
        )
    )
    assert (rows["session"].n_unique(), rows["base"].null_count()) == (1, 1)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (frame().drop("arrival_ns"), "neither arrival_ns nor interarrival_ns"),
        (frame().clear(), "has no requests"),
        (frame(arrival_ns=["a", "b", "c"]), "column arrival_ns is String"),
        (frame(arrival_ns=[0, None, 2]), "row 1 has arrival_ns = null"),
        (frame(arrival_ns=[0, 1, -2]), "row 2 has arrival_ns = -2"),
        (frame(arrival_ns=[0.0, float("nan"), 2.0]), "row 1 has arrival_ns = nan"),
        (frame(arrival_ns=[1_700_000_000 * 10**9] * 3), "not from 1970"),
        (frame(think_ns=[None, -1, 0]), "row 1 has think_ns = -1"),
        (frame(input_tokens=[1, 2, 10**12]), "row 2 has input_tokens = 1000000000000"),
        (frame(input_tokens=[1.0, 2.5, 3.0]), "row 1 has input_tokens = 2.5"),
        (frame(input_tokens=[1, None, 3]), "request 1 has no input_tokens"),
        (frame(id=[7, 8, 7]), "row 2 repeats id 7"),
        (frame(id=pl.Series([0, 1, 2**64 - 1], dtype=pl.UInt64)), "row 2 has id"),
        (frame(api=["chat", "grpc", "chat"]), "row 1 has api = 'grpc'"),
        (frame(parents=[[], [9], []]), "request 1 waits for 9, which is not in the file"),
        (frame(parents=[[], [2], [1]]), "request 1 waits for itself"),
        (frame(parents=[[], [], [2]]), "request 2 waits for itself"),
        (frame(base=[None, 2, None]), "request 1 has base 2, which does not come before it"),
        (frame(base=[None, 0, None], session=["a", "b", "c"]), "is in another session"),
        (frame(options=["{}", "[", "{}"]), "request 1 has options that is not valid JSON"),
        (frame(options=["{}", "{}", '{"a":' * 5000 + "1" + "}" * 5000]), "request 2 has options"),
        (frame(added=[[{"role": "user"}]] * 3), "request 0 has a message with no blocks"),
    ],
)
def test_a_bad_trace_is_refused_with_its_file_and_row(tmp_path, rows, message):
    rows.write_parquet(tmp_path / "bad.parquet")
    with pytest.raises(InputError, match=f"bad.parquet.*{message}"):
        read_trace(tmp_path / "bad.parquet")


def test_torn_missing_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "trace[1].parquet"
    with pytest.raises(InputError, match="does not exist"):
        read_trace(path)
    write_trace(frame(), path, {"from": "test"})
    assert Trace(path).origin == {"from": "test"}
    whole = path.read_bytes()
    for torn in (b"", whole[:-9], whole[:4] + b"\xff" * 300 + whole[304:]):
        path.write_bytes(torn)
        with pytest.raises(InputError, match="not a whole Parquet trace"):
            read_trace(path)
    pq.write_table(frame().to_arrow().replace_schema_metadata({"tracekit": '{"format_version": 2}'}), path)
    with pytest.raises(InputError, match="has format 2, newer than 1"):
        read_trace(path)


def test_what_rows_share_is_stored_once_and_text_is_private(tmp_path):
    noise = random.Random(0).randbytes(400_000).hex()
    system = {"role": "system", "json": json.dumps({"role": "system", "content": noise})}
    rows = pl.DataFrame({"arrival_ns": range(20), "added": [[system]] * 20}).with_columns(
        options=pl.lit("{}"), tools=pl.lit(json.dumps([noise[::-1]]))
    )
    write_trace(rows, tmp_path / "t.parquet", {})
    stat = (tmp_path / "t.parquet").stat()
    assert (stat.st_size < 1_000_000, stat.st_mode & 0o077) == (True, 0)
    assert pl.read_parquet(tmp_path / "t.parquet")["added"][19][0]["json"] == system["json"]
