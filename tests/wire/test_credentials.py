import json
import re

import polars as pl
import pytest

from tracekit.trace.read import read_trace
from tracekit.trace.write import write_trace
from tracekit.wire.credentials import MAY_HOLD_CREDENTIALS, without_credentials

KEY = "SECRET" + "x" * 20
IMAGE = f"https://bucket.example/a.png?size=2&X-Amz-Signature={KEY}"
LEAKS = [
    {"api_key": KEY},
    {"apiKey": KEY, "openai_key": KEY, "API_KEY_2": KEY, "auth_header": KEY},
    {"x-api-key": KEY},
    {"azure_ad_token": KEY},
    {"aws_secret_access_key": KEY},
    {"vertex_credentials": {"private_key": KEY}},
    {"extra_headers": {"X-Anything": KEY}},
    {"user_config": {"model_list": [{"litellm_params": {"anything": KEY}}]}},
    {"metadata": {"note": f"sk-{KEY}", "relay": f"Bearer {KEY}", "db": {"clientSecret": KEY}}},
    {"api_base": f"https://user:{KEY}@host/v1"},
    {"mcp_servers": [{"type": "url", "name": "s", "url": f"https://host/mcp?token={KEY}", "authorization_token": KEY}]},
    {"tools": [{"type": "mcp", "authorization": KEY, "headers": {"X-Key": KEY}}]},
    {"tools": [{"type": "shell", "environment": {"network_policy": {"domain_secrets": [{"value": KEY}]}}}]},
    {"data_sources": [{"type": "azure_search", "parameters": {"authentication": {"type": "api_key", "key": KEY}}}]},
    {"input": [{"type": "additional_tools", "tools": [{"type": "mcp", "authorization": KEY}]}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]}]},
]
SCHEMA = {"type": "object", "properties": {"token": {"type": "string"}, "headers": {"type": "object"}}}
HARMLESS = [
    {"max_tokens": 5, "prompt_cache_key": "k", "extra_key": "k", "eos_token": "</s>", "stop": ["sk-" + KEY]},
    {"chat_template_kwargs": {"bos_token": "<s>", "image_token": "<image>"}, "auth": True},
    {"tools": [{"type": "function", "function": {"name": "log_in", "parameters": SCHEMA}}]},
    {"tools": [{"name": "log_in", "input_schema": SCHEMA}], "response_format": {"json_schema": {"schema": SCHEMA}}},
    {"messages": [{"role": "user", "content": f"sk-{KEY}"}, {"role": "user", "content": IMAGE}]},
    {"messages": [{"content": [{"type": "tool_use", "name": "log_in", "input": {"password": KEY}}]}]},
    {"messages": [{"content": [{"type": "thinking", "thinking": "hm", "signature": KEY}]}]},
    {"input": [{"content": [{"type": "output_text", "text": "a", "logprobs": [{"token": "a"}]}]}]},
    {"messages": [{"content": [{"image_url": {"url": "https://host/a@2x.png?width=3"}}]}]},
]


@pytest.mark.parametrize("body", LEAKS)
def test_a_credential_is_taken_out_wherever_it_stands(body):
    before, found = json.dumps(body), set()
    assert KEY not in json.dumps(without_credentials(body, found))
    assert found and json.dumps(body) == before
    assert pl.Series([before]).str.contains(MAY_HOLD_CREDENTIALS).item()


@pytest.mark.parametrize("body", HARMLESS)
def test_what_people_and_models_wrote_is_left_alone(body):
    assert without_credentials(body) is body


def test_the_rest_of_an_object_and_of_a_url_stays():
    tool = {"type": "mcp", "server_url": "https://u:p@host/mcp?a=1&api_key=k#top", "authorization": "k"}
    assert without_credentials([tool]) == [{"type": "mcp", "server_url": "https://host/mcp?a=1#top"}]


def test_an_ordinary_message_is_passed_over_without_being_parsed():
    message = {"role": "tool", "content": json.dumps({"token": "a", "url": "https://host/?a"})}
    assert not re.search(MAY_HOLD_CREDENTIALS, json.dumps(message))


def test_a_stored_trace_is_read_and_written_without_its_credentials(tmp_path, capsys):
    offer = {"role": "developer", "json": json.dumps(LEAKS[-2]["input"][0]), "blocks": None, "reply_to": None}
    stored = {
        "options": json.dumps({"api_key": KEY, "n": 1}),
        "tools": json.dumps(LEAKS[-5]["tools"]),
        "added": [offer],
    }
    plain = {"options": None, "tools": None, "added": None}
    rows = [row | {"arrival_ns": 0, "input_tokens": 9, "output_tokens": 1} for row in (stored, plain)]
    pl.DataFrame(rows).write_parquet(tmp_path / "old.parquet")
    write_trace(pl.DataFrame(rows), tmp_path / "new.parquet", {})
    for found in (read_trace(tmp_path / "old.parquet"), pl.read_parquet(tmp_path / "new.parquet")):
        assert KEY not in str(found.rows()) and found["options"].to_list() == ['{"n":1}', None]
    assert capsys.readouterr().err.count("credentials in api_key, authorization, headers.") == 2
