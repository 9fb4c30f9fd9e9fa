"""Installs real agents at pinned versions, and records each against the scripted model with no route out.

python -m tests.agents.apps NAME FOLDER is the part that runs inside the network namespace.
"""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import tracekit
from tests.agents.upstream import QUESTION, scripted_model

NPM_PACKAGES = ["@openai/codex@0.177.4", "opencode-ai@1.19.5"]
PYTHON_PACKAGES = ["openai-agents==0.30.0"]
NAMES = ["codex", "codex-forking", "opencode", "agents-sdk"]

_PORT = 18300  # the namespace has its own ports
_CODEX_CONFIG = f"""
model = "smollm"
model_provider = "recorder"
sandbox_mode = "danger-full-access"  # its sandbox cannot start inside the namespace; the script only reads files
analytics.enabled = false

[model_providers.recorder]
name = "recorder"
base_url = "http://127.0.0.1:{_PORT}/v1"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
supports_websockets = true
"""
_OPENCODE_CONFIG = {
    "model": "recorder/smollm",
    "autoupdate": False,
    "share": "disabled",
    "provider": {
        "recorder": {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": "{env:OPENAI_BASE_URL}", "apiKey": "made-up"},
            "models": {"smollm": {"limit": {"context": 32768, "output": 4096}}},
        }
    },
}


def install():
    """Returns the folder that holds them, outside the checkout."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tracekit-agents")
    stamp, wanted = cache / "installed", " ".join(NPM_PACKAGES + PYTHON_PACKAGES)
    if not stamp.exists() or stamp.read_text() != wanted:
        npm_options = ["--ignore-scripts", "--no-audit", "--no-fund", "--prefix", cache / "node"]
        subprocess.run(["npm", "install", *npm_options, *NPM_PACKAGES], check=True)
        subprocess.run([sys.executable, "-m", "venv", cache / "python"], check=True)
        subprocess.run([cache / "python/bin/pip", "install", "-q", *PYTHON_PACKAGES], check=True)
        stamp.write_text(wanted)
    return cache


def record_offline(name, folder):
    """Returns the trace's path and the requests that the scripted model saw."""
    run_offline(folder, "tests.agents.apps", name, folder)
    return folder / "trace.parquet", json.loads((folder / "requests.json").read_text())


def run_offline(folder, module, *arguments):
    environment = {
        "AGENTS": install(),
        "HOME": folder / "home",
        "PATH": os.pathsep.join([str(Path(shutil.which("node")).parent), os.defpath]),
        "PYTHONPATH": Path(__file__).parents[2],
        "OPENAI_API_KEY": "made-up",
        "OPENAI_AGENTS_DISABLE_TRACING": 1,
        "OPENCODE_DISABLE_MODELS_FETCH": 1,
        "OPENCODE_DISABLE_DEFAULT_PLUGINS": 1,
    }
    only_loopback = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    only_these = ["env", "-i", *(f"{variable}={value}" for variable, value in environment.items())]
    inside = [sys.executable, "-m", module, *arguments]
    subprocess.run([*only_loopback, *only_these, *inside], stdin=subprocess.DEVNULL, check=True)


def _command(name):
    agents = Path(os.environ["AGENTS"])
    codex = [agents / "node/node_modules/.bin/codex", "exec", "--skip-git-repo-check"]
    processor = "arm64" if platform.machine() == "aarch64" else "x64"
    commands = {
        "codex": codex,
        "codex-forking": [*codex, "--enable", "multi_agent_v2"],  # each sub-agent inherits its lead's history
        "opencode": [agents / f"node/node_modules/opencode-linux-{processor}/bin/opencode", "run"],
        "agents-sdk": [agents / "python/bin/python", "-P", Path(__file__).with_name("sdk_app.py")],
    }
    return [*map(str, commands[name]), QUESTION]


def _record(name, folder):
    work, codex_home = folder / "work", Path.home() / ".codex"
    work.mkdir(parents=True)
    codex_home.mkdir(parents=True)
    (codex_home / "config.toml").write_text(_CODEX_CONFIG)
    (work / "opencode.json").write_text(json.dumps(_OPENCODE_CONFIG))
    for file in ("index", "north", "south"):
        lines = (f"Entry {n} of the {file} notes: the tide rose by {n * 7 % 13} feet at dawn.\n" for n in range(40))
        (work / f"{file}.txt").write_text("".join(lines))
    os.chdir(work)
    with scripted_model() as (url, requests):
        try:
            tracekit.record(folder / "trace.parquet", upstream=url, port=_PORT, duration="3m", command=_command(name))
        finally:
            (folder / "requests.json").write_text(json.dumps(requests))


if __name__ == "__main__":
    _record(sys.argv[1], Path(sys.argv[2]))
