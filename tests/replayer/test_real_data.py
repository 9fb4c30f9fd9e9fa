"""A public trace on the wire, and a real model behind it."""

import os

import polars as pl
import pytest

import tracekit
from tests.replayer.scripted import Scripted, prompt_tokens

_TEMPLATE_TOKENS = 10  # the scripted server's, before the first word


def test_mooncake_prompts_have_the_traced_lengths_and_share_the_traced_prefixes(shared, replay, tmp_path):
    source = pl.read_ndjson(shared / "data/mooncake/conversation_trace.jsonl").head(400).with_columns(output_length=1)
    source.write_ndjson(tmp_path / "head.jsonl")
    tracekit.import_trace(tmp_path / "head.jsonl", tmp_path / "head.parquet")
    with Scripted() as server:
        replay(tmp_path / "head.parquet", server.url, speed="200x")
    sent, first_with, longest = server.by_id(), {}, 0
    for number, (length, ids) in enumerate(source.select("input_length", "hash_ids").iter_rows()):
        assert prompt_tokens(sent[number].body) == length
        if known := [block for block in ids if block in first_with]:
            earlier = first_with[known[-1]]
            common = os.path.commonprefix([sent[number].texts[0].split(), sent[earlier].texts[0].split()])
            traced = min(len(known) * 512, length, source["input_length"][earlier])
            assert 0 <= len(common) + _TEMPLATE_TOKENS - traced <= 2, "a word or two can agree by chance"
            longest = max(longest, traced)
        first_with = dict.fromkeys(ids, number) | first_with
    assert longest > 10_000


TURNS = {"parents": [[], [0], [1]], "think_ns": 0, "input_tokens": [120, 170, 220], "output_tokens": 16}


@pytest.mark.rig
@pytest.mark.timeout(900)
@pytest.mark.parametrize("api", ["chat", "completions", "messages", "responses"])
def test_a_real_server_sees_the_traced_lengths_and_hits_its_cache_only_within_a_run(replay, real_url, api):
    for _ in range(2):
        requests = replay(TURNS, real_url, api=api).requests
        assert requests["status"].to_list() == ["ok"] * 3
        assert requests["input_tokens"].to_list() == pytest.approx(TURNS["input_tokens"], rel=0.03)
        if api != "messages":  # where it does not honour ignore_eos
            assert requests["output_tokens"].to_list() == [16] * 3
        first, *later = requests["cached_tokens"]
        assert first <= 26, "only the template's own system prompt"
        assert all(cached >= before - 10 for cached, before in zip(later, requests["input_tokens"], strict=False))
