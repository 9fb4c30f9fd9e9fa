"""What listening costs, and how right its times are by the witness's clock. It needs tcpdump, ip and unshare.

python benchmarks/listener.py [--seconds 10] [--loads 5000 20000 40000]

A replay sends load across a veth pair at an MTU of 1,500, and `record --sniff --run` listens at the server's end.
The listener's CPU time is that of tracekit and tcpdump together, beside the same chunks' cost to the replay's worker.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl
from rig import TRACEKIT, p99_ms, poisson, run_measured, show, witness

from testbed.namespaces import AS_SERVER, client_namespace
from tracekit.run.read import open_run

_HANDOVER_S = 1.5  # until the kernel has given tcpdump its last packets


def cpu_ns(pid: int) -> int:
    """Of a process and its children."""
    tasks = list(Path(f"/proc/{pid}/task").iterdir())
    children = [int(child) for task in tasks for child in (task / "children").read_text().split()]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) + sum(map(cpu_ns, children))


def measure(inside: list[str], chunks_per_s: int, seconds: float, options: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        poisson(chunks_per_s / 200, seconds).write_parquet(folder / "load.parquet")
        with witness(folder, seconds=seconds + 120) as server:
            command = [*TRACEKIT, "record", "--sniff", server.url.rpartition(":")[2], "--run", "heard", *options]
            with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE) as listener:
                try:
                    assert listener.stderr.readline().startswith(b"Listening")
                    before_ns = cpu_ns(listener.pid)
                    replay = [*TRACEKIT, "replay", "load.parquet", "--url", server.url, "-o", "sent", "--json"]
                    run_measured([*inside, *replay], cwd=folder, limit_s=seconds + 90)
                    time.sleep(_HANDOVER_S)
                    listener_ns = cpu_ns(listener.pid) - before_ns
                finally:
                    listener.send_signal(signal.SIGINT)
                    listener.communicate()
        heard, sent, truth = open_run(folder / "heard"), open_run(folder / "sent"), server.truth()
        requests = heard.requests.filter(status="ok").collect()
        chunks = requests["output_chunks"].sum()
        row = {
            "chunks/s": chunks_per_s,
            "options": " ".join(options),
            "heard": f"{requests.height}/{truth.height}",
            "chunks_missing": truth["tokens"].sum() - chunks,
            "listener_us_per_chunk": listener_ns / 1e3 / chunks,
            "worker_us_per_chunk": sent.info.workers[0].cpu_ns / 1e3 / chunks,
        }
        if not options:  # without text, no id joins a request to the truth
            true_ttft = pl.col("first_token_ns") - pl.col("arrival_ns")
            both = requests.join(truth.select(response_id=pl.format("w-{}", "seq"), true=true_ttft), on="response_id")
            row["ttft_error_p99_ms"] = p99_ms((both["first_token_ns"] - both["sent_ns"] - both["true"]).abs())
        return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--loads", type=int, nargs="*", default=[5_000, 20_000, 40_000], help="chunks/s")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.in_namespace:
        os.execvp(AS_SERVER[0], [*AS_SERVER, sys.executable, *sys.argv, "--in-namespace"])
    with client_namespace() as words:
        cases = [(load, []) for load in arguments.loads] + [(arguments.loads[-1], ["--no-text"])]
        show([measure(words, load, arguments.seconds, options) for load, options in cases])
