"""What recording costs: TTFT added by the witness's clock, CPU for each chunk, and the time to seal a journal.

python benchmarks/recorder.py [--beside CHECKOUT] [--mitmdump PATH] [--seconds 10] [--loads N ...] [--sealed 1000000]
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
from tracekit.link.journal import Journal
from tracekit.link.seal import seal
seal(Journal(open(sys.argv[1], "rb"), "journal"), pathlib.Path(sys.argv[2]), {}, has_text=True)"""


CHUNKS_PER_REQUEST = 200


def cpu_s(pid: int) -> np.ndarray:
    """Of a process, and of its children together."""
    tasks = list(Path(f"/proc/{pid}/task").iterdir())
    own = sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9
    children = [int(child) for task in tasks for child in (task / "children").read_text().split()]
    return np.array([own, sum(cpu_s(child).sum() for child in children)])


@contextmanager
def proxy(command: list, cwd: Path):
    """Gives its URL and its process id."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    printing = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE if "record" in command else subprocess.DEVNULL}
    with subprocess.Popen([*command, str(port)], cwd=cwd, **printing) as process:
        try:
            if process.stderr:
                process.stderr.readline()  # tracekit says when it is ready
            else:
                time.sleep(4)
            yield f"http://127.0.0.1:{port}", process.pid
        finally:
            process.send_signal(signal.SIGTERM)
            process.communicate()


def measure(name: str, chunks_per_s: int, options: argparse.Namespace) -> dict:
    """`added` is the TTFT that the client saw, less the one that the server gave."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        poisson(chunks_per_s / CHUNKS_PER_REQUEST, options.seconds).write_parquet(folder / "load.parquet")
        with witness(folder, seconds=options.seconds + 300) as server:
            record = [*TRACEKIT, "record", "--upstream", server.url, "-o", str(folder / "trace.parquet")]
            commands = {
                "tracekit": [*record, "--port"],
                "tracekit --no-text": [*record, "--no-text", "--port"],
                "beside": [*record, "--port"],
                "bare relay": [sys.executable, Path(__file__).with_name("relay.py"), server.url.rpartition(":")[2]],
                "mitmproxy": [
                    *(options.mitmdump, "-q", "--mode", f"reverse:{server.url}", "-w", "flows"),
                    *("--set", f"confdir={folder}", "--set", "stream_large_bodies=1"),
                    *("--set", "store_streamed_bodies=true", "--listen-host", "127.0.0.1", "--listen-port"),
                ],
            }
            cwd = options.beside if name == "beside" else folder
            with proxy(commands[name], cwd) if name in commands else nullcontext((server.url, 0)) as (url, pid):
                replay = [*TRACEKIT, "replay", "load.parquet", "--url", url, "-o", "run", "--workers", "1", "--json"]
                before = cpu_s(pid) if pid else 0
                run_measured(replay, cwd=folder, limit_s=options.seconds + 240)
                used = cpu_s(pid) - before if pid else np.zeros(2)
        truth = server.truth().select(
            response_id=pl.format("w-{}", "seq"), true_ns=pl.col("first_token_ns") - pl.col("arrival_ns")
        )
        requests = open_run(folder / "run").requests.collect()
    both = requests.filter(status="ok").join(truth, on="response_id")
    p50, p99 = np.quantile((both["first_token_ns"] - both["sent_ns"] - both["true_ns"]) / 1e6, [0.5, 0.99])
    proxy_us, writer_us = used * 1e6 / (requests.height * CHUNKS_PER_REQUEST)
    added = {"ok": f"{both.height}/{requests.height}", "added_p50_ms": p50, "added_p99_ms": p99}
    return added | {"proxy_us_per_chunk": proxy_us, "writer_us_per_chunk": writer_us}


def added_ttft(options: argparse.Namespace) -> list[dict]:
    names = [*options.through, *(["beside"] if options.beside else []), *(["mitmproxy"] if options.mitmdump else [])]
    return [
        {"chunks/s": load, "through": name, **measure(name, load, options)} for load in options.loads for name in names
    ]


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
    parser.add_argument("--beside", type=Path, help="a checkout of another version of tracekit")
    parser.add_argument("--through", nargs="*", default=["direct", "bare relay", "tracekit", "tracekit --no-text"])
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--loads", type=int, nargs="*", default=[5_000, 10_000, 20_000], help="chunks/s")
    parser.add_argument("--sealed", type=int, default=1_000_000, help="requests in the journal; 0 skips it")
    arguments = parser.parse_args()
    if arguments.loads:
        show(added_ttft(arguments))
    if arguments.sealed:
        show([sealing(arguments.sealed)])
