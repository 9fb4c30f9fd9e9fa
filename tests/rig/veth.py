"""Runs a real agent against real vLLM across a veth pair, and records it through the proxy and from the wire at once.

python -m tests.rig.veth FOLDER AGENTS runs in a new network namespace, which becomes the server's. Neither that nor
the agent's has a route out.
"""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import tracekit
from testbed.engines import engine
from testbed.namespaces import CLIENT_ADDRESS, client_namespace

PORT = 18800
QUESTIONS = ["What is in this folder?", "Which file is the longest?", "Say that again in one line."]
_OPENCODE = {
    "model": "engine/smollm",
    "autoupdate": False,
    "share": "disabled",
    "permission": {"*": "deny", "glob": "allow", "grep": "allow"},  # the pretend model calls tools at random
    "provider": {
        "engine": {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": "{env:OPENAI_BASE_URL}", "apiKey": "made-up-key-0123456789"},
            "models": {"smollm": {"limit": {"context": 32768, "output": 4096}}},
        }
    },
}


def agent_command(folder, agents):
    work = folder / "work"
    work.mkdir()
    (work / "opencode.json").write_text(json.dumps(_OPENCODE))
    (work / "notes.txt").write_text("The river rose at dawn.\n" * 50)
    (opencode,) = agents.glob("node/node_modules/opencode-linux-*[0-9]/bin/opencode")
    turns = [[str(opencode), "run", *(["--continue"] if at else []), text] for at, text in enumerate(QUESTIONS)]
    variables = f"HOME={shlex.quote(str(folder))} OPENAI_BASE_URL=$OPENAI_BASE_URL"
    variables += " OPENCODE_DISABLE_MODELS_FETCH=1 OPENCODE_DISABLE_DEFAULT_PLUGINS=1"
    variables += f" PATH={Path(shutil.which('node')).parent}:/usr/bin:/bin"
    steps = [f"env -i {variables} {shlex.join(turn)} < /dev/null" for turn in turns]
    return ["sh", "-ec", "; ".join([f"cd {shlex.quote(str(work))}", *steps])]


def main(folder, agents):
    with client_namespace() as inside, engine("vllm", port=PORT) as url:
        proxy = [sys.executable, "-m", "tracekit", "record", "--upstream", url, "--host", CLIENT_ADDRESS]
        proxy += ["-o", folder / "proxy.parquet", "--run", folder / "proxy", "--", *agent_command(folder, agents)]
        to_file = ["tcpdump", "-Z", "root", "-i", "server", "-U", "-w", folder / "ethernet.pcap", f"tcp port {PORT}"]
        with subprocess.Popen(to_file) as tcpdump:
            try:
                command = [str(word) for word in (*inside, *proxy)]
                tracekit.record(folder / "wire.parquet", sniff=PORT, run=folder / "wire", command=command)
                time.sleep(1.5)  # for the kernel to hand over its last packets
            finally:
                tcpdump.terminate()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
