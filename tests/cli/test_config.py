import json

import pytest
from typer.testing import CliRunner

import tracekit
from tracekit import InputError
from tracekit.cli import app

NIGHTLY = """
[record]
sessions = 3
turns = 1
output-tokens = 2

[replay]
speed = "max"
no-prime = true
max_error_rate = 0.5
slo = "ttft_p99<1m"
label = { build = "0.36", card = "L40S" }
extra-body = { temperature = 0 }

[report]
json = true
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(config, *arguments):
        (tmp_path / "nightly.toml").write_bytes(config if isinstance(config, bytes) else config.encode("utf-8-sig"))
        return CliRunner().invoke(app, [*arguments, "--config", "nightly.toml"], catch_exceptions=False)

    return invoke


def test_each_command_takes_its_own_table_and_the_command_line_wins(run, sim_url):
    run(NIGHTLY, "record", "--sessions", "2")
    assert run(NIGHTLY, "replay", "trace.parquet", "--url", sim_url, "-o", "run", "--speed", "50x").exit_code == 0
    info = tracekit.load_run("run").info
    assert info.labels == {"build": "0.36", "card": "L40S"}
    stored = [info.options[name] for name in ("speed", "prime", "max_error_rate", "extra_body")]
    assert stored == [50, False, 0.5, {"temperature": 0}]
    assert json.loads(run(NIGHTLY, "report", "run").stdout)["requests"]["ok"] == 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[replay]\nsped = 2", r"\[replay\] has no option sped. Did you mean speed\?"),
        ("[relpay]\nspeed = 2", r"\[relpay\] is not a command. Did you mean replay\?"),
        ("sessions = 2", r"Put it under \[record\]"),
        ("[replay]\nspeed = 2x", "not TOML.*line 2"),
        ("[replay]\nloop = 'no'", "loop must be true or false"),
        ("[replay]\nspeed = [1, 2]", "speed takes one value"),
        ("[replay]\nprime = true\nno-prime = true", "sets --prime twice"),
        ("[record]\nconfig = 'other.toml'", "has no option config"),
        ("[record]".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_fault_in_any_table_is_named_before_anything_runs(run, tmp_path, config, message):
    with pytest.raises(InputError, match=message):
        run(config, "record")
    assert not (tmp_path / "trace.parquet").exists()


@pytest.mark.parametrize("label", ["build", "=3", "two words=1", "a=" + "x" * 1001])
def test_a_label_needs_a_key_and_a_value(label):
    with pytest.raises(InputError, match="--label"):
        tracekit.ReplayOptions(label=[label])
