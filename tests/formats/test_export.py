import json

import polars as pl
import pytest

import tracekit
from tests.link.linking import link_calls
from tracekit import InputError
from tracekit.link.linker import Call

ASK, ANSWER = {"role": "user", "content": "Name a river. " * 9}, {"role": "assistant", "content": "The Danube."}
LENGTHS = pl.DataFrame(
    {
        "arrival_ns": [1_400_000, 2_600_000, 3_000_000, 4_000_000],
        "input_tokens": [10, 17, 3, 4],
        "output_tokens": [2, 0, None, 1],
        "parents": [[], [0], [], []],
        "status": ["ok", "failed", None, "rejected"],
    }
)


@pytest.fixture
def recorded():
    """Two turns of every API, with tools, an image, unknown fields and a lone surrogate."""
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,x"}}], "name": "\ud800"}
    prompt, item = "Once upon a time, " * 20, {"type": "message", "role": "assistant", "content": "Nile"}
    turns = [
        ("chat", {"messages": [ASK], "tools": [{"name": "f"}], "odd": {"a": 1.5}}, ANSWER),
        ("chat", {"messages": [ASK, ANSWER, image], "model": "m"}, ANSWER),
        ("messages", {"system": "Be brief.", "messages": [image], "max_tokens": 9}, ANSWER),
        ("messages", {"system": "Be brief.", "messages": [image, ANSWER, ASK], "max_tokens": 9}, ANSWER),
        ("completions", {"prompt": prompt}, "there was a king of the north."),
        ("completions", {"prompt": f"{prompt}there was a king of the north. And then"}, " he left"),
        ("responses", {"input": "Name one.", "instructions": "Be kind."}, item),
        ("responses", {"input": "Another?", "previous_response_id": "r6"}, item),
        ("generate", {"input_ids": [1, 2]}, "x"),
    ]
    return link_calls(
        Call(api=api, body=body, reply=[reply], start_ns=10 * at, end_ns=10 * at + 5, response_id=f"r{at}")
        for at, (api, body, reply) in enumerate(turns)
    )


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_mooncake_ids_stand_for_prefixes_and_whole_lengths_are_kept(tmp_path):
    written = lines(tracekit.export(LENGTHS, tmp_path / "out", format="mooncake", block_size=4))
    assert [(line["timestamp"], line["input_length"], line["output_length"]) for line in written] == [
        (1, 10, 2),
        (3, 17, 1),
        (3, 3, None),
    ]
    assert [line["hash_ids"] for line in written] == [[0, 1, 2], [0, 1, 3, 4, 5], [6]]


def test_mooncake_comes_back_as_it_went_in(imported, tmp_path):
    rows = [
        {"timestamp": at, "input_length": tokens, "output_length": 5, "hash_ids": ids}
        for at, tokens, ids in ((0, 600, [0, 1]), (7, 1024, [0, 2]), (9, 1100, [0, 2, 3]))
    ]
    written = lines(tracekit.export(imported(rows)[1], tmp_path / "out", format="mooncake"))
    assert written == [rows[0] | {"exported_by": "tracekit"}, *rows[1:]]


def test_mooncake_of_a_recording_shares_its_history_and_holds_no_text(recorded, tmp_path):
    path = tracekit.export(recorded, tmp_path / "out", format="mooncake", block_size=16)
    written = lines(path)
    assert [line["input_length"] for line in written] == recorded["input_tokens"].to_list()
    assert written[2]["hash_ids"][:-1] == written[3]["hash_ids"][: len(written[2]["hash_ids"]) - 1] != []
    assert "river" not in path.read_text()


def test_bodies_are_whole_and_import_back_to_the_same_trace(recorded, tmp_path):
    path = tracekit.export(recorded, tmp_path / "out", format="jsonl")
    written = lines(path)
    assert written[3]["url"] == "/v1/messages"
    assert (written[3]["body"]["system"], written[3]["body"]["messages"][1:]) == ("Be brief.", [ANSWER, ASK])
    assert (len(written[7]["body"]["input"]), "previous_response_id" in written[7]["body"]) == (3, False)
    assert path.stat().st_mode & 0o077 == 0
    again = tracekit.import_trace(path, tmp_path / "again.parquet")
    assert tracekit.read_trace(again).equals(tracekit.read_trace(recorded))


def test_a_trace_without_text_gets_generated_bodies_and_comes_back_without_text(tmp_path):
    path = tracekit.export(LENGTHS, tmp_path / "out", format="jsonl")
    assert [len(message["content"].split()) for message in lines(path)[1]["body"]["messages"]] == [10, 2, 5]
    again = tracekit.import_trace(path, tmp_path / "again.parquet")
    assert tracekit.read_trace(again).equals(tracekit.read_trace(LENGTHS))


def test_an_edited_body_is_what_gets_imported(recorded, imported, tmp_path):
    written = lines(tracekit.export(recorded.head(2), tmp_path / "out", format="jsonl"))
    written[1]["body"]["messages"][0]["content"] = "Scrubbed."
    trace, summary = imported(written)
    assert "linked anew" in str(summary)
    assert json.loads(trace["added"][1][0]["json"])["content"] == "Scrubbed."


@pytest.mark.parametrize("format", ["mooncake", "jsonl"])
def test_force_replaces_only_an_export(tmp_path, format):
    path = tracekit.export(LENGTHS, tmp_path / "out", format=format)
    with pytest.raises(InputError, match="--force"):
        tracekit.export(LENGTHS, path, format=format)
    assert len(lines(tracekit.export(LENGTHS.head(1), path, format=format, force=True))) == 1
    path.write_text(theirs := '{"timestamp": 0, "input_length": 1, "output_length": 1, "hash_ids": [0]}\n')
    with pytest.raises(InputError, match="not all tracekit's own"):
        tracekit.export(LENGTHS, path, format=format, force=True)
    assert path.read_text() == theirs


def test_the_command_names_its_output_after_the_trace(cli, tmp_path):
    LENGTHS.write_parquet(tmp_path / "day.parquet")
    cli("export", "day.parquet", "--format", "mooncake")
    assert len(lines(tmp_path / "day.mooncake.jsonl")) == 3
