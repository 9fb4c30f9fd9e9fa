import json

import polars as pl
import pytest

import tracekit

pytestmark = pytest.mark.rig

FIELDS = {"city": {"type": "string"}, "days": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "tides")]


def test_real_vllm_has_no_invalid_reply(vllm_url, tmp_path):
    rows = [
        {
            "arrival_ns": number * 10**8,
            "output_tokens": 60,
            "added": [{"role": "user", "json": json.dumps({"role": "user", "content": f"Look up town {number}."})}],
            "tools": json.dumps(TOOLS) if number % 3 else None,
            "options": json.dumps({"max_tokens": 150}),
        }
        for number in range(45)
    ]
    report = tracekit.replay(pl.DataFrame(rows), url=vllm_url, output_length="natural", output=tmp_path / "run")
    assert tracekit.load_run(report).requests.collect()["tool"].is_in(["weather", "tides"]).sum() == 30
    assert (report.figures["invalid_rate"], report.figures["replies"]["checked"]) == (0, 45)
