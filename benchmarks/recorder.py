"""What recording costs: TTFT added beside mitmproxy's, by the witness's clock, and the time to seal a journal.

python benchmarks/recorder.py [--mitmdump PATH] [--seconds 10] [--sealed 1000000]
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import polars as pl
from rig import TRACEKIT, poisson, run_measured, show, witness

from tracekit.common.scratch import Scratch
from tracekit.link.journal import JournalWriter, start_journal
from tracekit.link.linker import Call, Linker
from tracekit.run.read import open_run

SEAL = """import sys, pathlib
from tracekit.link.seal import seal
seal(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), {}, has_text=True)"""


@contextmanager
def proxy(command: list, folder: Path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, str(port)], cwd=folder, **quiet) as process:
        try:
            time.sleep(4)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.send_signal(signal.SIGTERM)


def ttft_over_the_truth(name: str, chunks_per_s: int, options: argparse.Namespace) -> tuple[np.ndarray, str]:
    """The TTFT that the client saw, less the one that the server gave, in ms."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        poisson(chunks_per_s / 200, options.seconds).write_parquet(folder / "load.parquet")
        with witness(folder, seconds=options.seconds + 120) as server:
            commands = {
                "tracekit": [*TRACEKIT, "record", "--upstream", server.url, "--port"],
                "tracekit --no-text": [*TRACEKIT, "record", "--upstream", server.url, "--no-text", "--port"],
                "mitmproxy": [
                    *(options.mitmdump, "-q", "--mode", f"reverse:{server.url}", "-w", "flows"),
                    *("--set", f"confdir={folder}", "--set", "stream_large_bodies=1"),
                    *("--set", "store_streamed_bodies=true", "--listen-host", "127.0.0.1", "--listen-port"),
                ],
            }
            with proxy(commands[name], folder) if name in commands else nullcontext(server.url) as url:
                replay = [*TRACEKIT, "replay", "load.parquet", "--url", url, "-o", "run", "--json"]
                run_measured(replay, cwd=folder, limit_s=options.seconds + 90)
        truth = server.truth().select(
            response_id=pl.format("w-{}", "seq"), true_ns=pl.col("first_token_ns") - pl.col("arrival_ns")
        )
        requests = open_run(folder / "run").requests.collect()
        both = requests.filter(status="ok").join(truth, on="response_id")
        return (
            (both["first_token_ns"] - both["sent_ns"] - both["true_ns"]) / 1e6
        ).to_numpy(), f"{both.height}/{requests.height}"


def added_ttft(options: argparse.Namespace) -> list[dict]:
    rows = []
    for load in options.loads:
        for name in ("direct", "tracekit", "tracekit --no-text", *(["mitmproxy"] if options.mitmdump else [])):
            over, ok = ttft_over_the_truth(name, load, options)
            p50, p99 = np.quantile(over, [0.5, 0.99])
            rows.append({"chunks/s": load, "through": name, "ok": ok, "added_p50_ms": p50, "added_p99_ms": p99})
    return rows


def sealing(requests: int) -> dict:
    """Conversations of five turns, each with a new question of 200 characters and a reply of 400."""
    with tempfile.TemporaryDirectory() as scratch:
        path, linker, linked = Path(scratch, "journal"), Linker(Scratch()), []
        messages = [{"role": "system", "content": "Be brief. " * 100}]
        for turn in range(5):
            messages = [*messages, {"role": "user", "content": "@" * 200}]
            reply = {"role": "assistant", "content": "@" * 400}
            exchange = Call(body={"messages": messages}, reply=[reply], start_ns=2 * turn, end_ns=2 * turn + 1)
            linked.append(linker.add(exchange, turn))
            messages = [*messages, reply]
        start_journal(path, {})
        journal, question, answer = JournalWriter(path), "", ""
        for number in range(requests):
            row, first = linked[number % 5], number - number % 5
            question, echo, answer = os.urandom(100).hex(), answer, os.urandom(200).hex()
            added = [
                sent
                | {"json": sent["json"].replace("@" * 400, echo).replace("@" * 200, question)}
                | {"reply_to": None if sent["reply_to"] is None else number - 1}
                for sent in row["added"]
            ]
            links = {"parents": [number - 1], "base": number - 1} if number % 5 else {}
            own = {"id": number, "arrival_ns": number * 10**6, "session": f"session-{first}", "added": added}
            journal.append(row | links | own | {"reply": row["reply"].replace("@" * 400, answer)})
        journal.close()
        usage = run_measured([sys.executable, "-c", SEAL, path, trace := Path(scratch, "trace.parquet")])
        sizes = {"journal_mb": path.stat().st_size / 1e6, "trace_mb": trace.stat().st_size / 1e6}
        return {"sealed": requests, "seconds": usage.seconds, "peak_mb": usage.peak_mb, **sizes}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mitmdump", help="mitmproxy's program, installed in an environment of its own")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--loads", type=int, nargs="*", default=[5_000, 10_000, 20_000], help="chunks/s")
    parser.add_argument("--sealed", type=int, default=1_000_000, help="requests in the journal; 0 skips it")
    arguments = parser.parse_args()
    if arguments.loads:
        show(added_ttft(arguments))
    if arguments.sealed:
        show([sealing(arguments.sealed)])
