"""Replays a workload through the recorder to a simulated server with faults, and then that recording through
`record --no-text`. Memory and open files must stay flat, and the requests sent, recorded and served must agree.

python benchmarks/soak.py [--minutes 15] [--rate 50]    (Linux only; each of the two passes takes that long)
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
SAMPLES_PER_FIFTH = 12
MOST_RISE = {"mb": 5, "files": 20}  # in the median, from the third fifth of a pass to the last


def held(name: str, pid: int) -> dict:
    status = Path(f"/proc/{pid}/status").read_text()
    return {f"{name}_mb": int(re.search(r"VmRSS:\s*(\d+)", status)[1]) // 1024} | {
        f"{name}_files": len(list(Path(f"/proc/{pid}/fd").iterdir()))
    }


def only_child(pid: int) -> int:
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())


def stays_flat(samples: list[dict]) -> bool:
    fifth = (pl.int_range(pl.len()) // SAMPLES_PER_FIFTH + 1).alias("fifth")
    medians = pl.DataFrame(samples).group_by(fifth, maintain_order=True).median().cast(pl.Int64).to_dicts()
    show(medians)
    rose = [name for name in samples[0] if medians[4][name] - medians[2][name] > MOST_RISE[name.partition("_")[2]]]
    print(f"Still rising: {', '.join(rose) or 'nothing'}.")
    return not rose


def counts_agree(run: Path, recording: Path, metrics: str) -> bool:
    served = int(float(re.search(r"^tracekit:requests_received_total\S* (\S+)", metrics, re.M)[1]))
    served_ok = int(float(re.search(r'^tracekit:requests_ended_total\S*"ok"\S* (\S+)', metrics, re.M)[1]))
    sent, recorded = open_run(run).requests.drop_nulls("sent_ns").collect(), tracekit.read_trace(recording)
    # The replay's probes are in no run, and end at least 0.3 s before it begins.
    before_ns = recorded["arrival_ns"].max() - (sent["sent_ns"].max() - sent["sent_ns"].min()) - 150e6
    early, ok = recorded.filter(pl.col("arrival_ns") < before_ns), pl.col("status") == "ok"
    counts = [
        {"requests": "sent", "all": sent.height + early.height, "ok": sent.filter(ok).height + early.filter(ok).height},
        {"requests": "recorded", "all": recorded.height, "ok": recorded.filter(ok).height},
        {"requests": "served", "all": served, "ok": served_ok},
    ]
    show(counts)
    print(f"{early.height} of those sent were the replay's probes.")
    return len({(row["all"], row["ok"]) for row in counts}) == 1


def soak(load: Path, recording: Path, seconds: float, *flags: str) -> bool:
    record = [*TRACEKIT, "record", "--port", "0", "-o", recording, *flags, "--upstream"]
    log, run = recording.with_suffix(".log"), recording.with_suffix(".run")
    with (
        simulated_server(fault=FAULTS, prefill_speed=1e6) as url,
        log.open("w") as said,
        subprocess.Popen([*record, url], stderr=said) as recorder,
    ):
        try:
            while not (address := re.search(r"OPENAI_BASE_URL=(\S+)\n", log.read_text())):
                assert recorder.poll() is None, log.read_text()
                time.sleep(0.1)
            command = [*TRACEKIT, "replay", load, "--url", address[1], "-o", run, "--duration", str(seconds)]
            command += ["--timeout", "5s", "--session-header", "x-session-id", "--no-prime"]
            with subprocess.Popen(command, stdout=said, stderr=said) as replay:
                while not any(run.glob("requests/part-*[1-9].parquet")):
                    assert replay.poll() is None, log.read_text()
                    time.sleep(0.1)
                pids = {"driver": replay.pid, "worker": only_child(replay.pid)}
                pids |= {"proxy": recorder.pid, "writer": only_child(recorder.pid)}
                samples = []
                for _ in range(5 * SAMPLES_PER_FIFTH):
                    samples.append({name: n for each in pids.items() for name, n in held(*each).items()})
                    time.sleep(0.98 * seconds / (5 * SAMPLES_PER_FIFTH))
            time.sleep(1)
            metrics = urlopen(f"{url}/metrics").read().decode()
        finally:
            recorder.terminate()
    print(*re.findall("^(?:Wrote|Requests not recorded).*", log.read_text(), re.M), sep="\n")
    return stays_flat(samples) & counts_agree(run, recording, metrics)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--rate", type=float, default=50, help="requests/s")
    arguments = parser.parse_args()
    seconds = arguments.minutes * 60
    with tempfile.TemporaryDirectory() as scratch:
        load, text, no_text = (Path(scratch, f"{name}.parquet") for name in ("load", "text", "no-text"))
        tracekit.record(load, workload="chat", rate=arguments.rate, duration=seconds, output_tokens="20..80")
        sys.exit(not soak(load, text, seconds) & soak(text, no_text, seconds, "--no-text"))
