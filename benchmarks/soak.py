"""Replays through the recorder to a simulated server with faults. Memory and open files must stay flat, and the
requests sent, recorded and served must agree. Linux only.

python benchmarks/soak.py [--minutes 15] [--rate 50]
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import urlopen

import polars as pl
from rig import TRACEKIT, show

import tracekit
from tracekit.jobs.serve import simulated_server
from tracekit.run.read import open_run

FAULTS = dict.fromkeys(["429", "500", "503", "empty", "garbage", "error", "abort", "cut", "reset", "stall"], 0.005)


def held(name: str, pid: int) -> dict:
    status = Path(f"/proc/{pid}/status").read_text()
    return {f"{name}_mb": int(re.search(r"VmRSS:\s*(\d+)", status)[1]) // 1024} | {
        f"{name}_files": len(list(Path(f"/proc/{pid}/fd").iterdir()))
    }


def soak(folder: Path, seconds: float, rate: float) -> bool:
    load = tracekit.record(
        folder / "load.parquet", workload="chat", rate=rate, duration=seconds, output_tokens="20..80"
    )
    record = [*TRACEKIT, "record", "--port", "0", "-o", folder / "recorded.parquet", "--upstream"]
    with (
        simulated_server(fault=FAULTS, prefill_speed=1e6) as url,
        (folder / "log").open("w") as log,
        subprocess.Popen([*record, url], stderr=log) as recorder,
    ):
        try:
            while not (address := re.search(r"OPENAI_BASE_URL=(\S+)\n", (folder / "log").read_text())):
                assert recorder.poll() is None, (folder / "log").read_text()
                time.sleep(0.1)
            scribe = int(Path(f"/proc/{recorder.pid}/task/{recorder.pid}/children").read_text())
            options = ["--url", address[1], "-o", folder / "run", "--timeout", "5s", "--duration", str(seconds)]
            options += ["--session-header", "x-session-id", "--no-prime"]
            with subprocess.Popen([*TRACEKIT, "replay", load, *options, "--json"], stdout=subprocess.DEVNULL) as replay:
                samples, started = [], time.monotonic()
                for tenth in range(1, 10):
                    time.sleep(max(started + seconds * tenth / 10 - time.monotonic(), 0))
                    assert replay.poll() is None, "the replay ended early"
                    processes = held("replay", replay.pid) | held("proxy", recorder.pid) | held("writer", scribe)
                    samples.append({"seconds": round(seconds * tenth / 10), **processes})
            time.sleep(1)
            metrics = urlopen(f"{url}/metrics").read().decode()
        finally:
            recorder.terminate()
    show(samples)
    served = int(float(re.search(r"^tracekit:requests_received_total\S* (\S+)", metrics, re.M)[1]))
    served_ok = int(float(re.search(r'^tracekit:requests_ended_total\S*"ok"\S* (\S+)', metrics, re.M)[1]))
    run, recorded = open_run(folder / "run"), tracekit.read_trace(folder / "recorded.parquet")
    sent = run.requests.filter(pl.col("sent_ns").is_not_null()).collect()
    # The replay's probes name no session, and are in no run.
    early, ok = recorded.filter(~pl.col("session").is_in(sent["session"].implode())), pl.col("status") == "ok"
    counts = [
        {"requests": "sent", "all": sent.height + early.height, "ok": sent.filter(ok).height + early.filter(ok).height},
        {"requests": "recorded", "all": recorded.height, "ok": recorded.filter(ok).height},
        {"requests": "served", "all": served, "ok": served_ok},
    ]
    show(counts)
    print(f"{early.height} of those sent were the replay's probes.")
    print(*(folder / "log").read_text().splitlines()[-3:], sep="\n")
    return len({(row["all"], row["ok"]) for row in counts}) == 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--rate", type=float, default=50, help="requests/s")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not soak(Path(scratch), arguments.minutes * 60, arguments.rate))
