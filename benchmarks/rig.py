"""What the benchmarks share: the witness server, loads for it, and a run's errors by the witness's clock."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import trustme

TRACEKIT = [sys.executable, "-m", "tracekit"]
_BUILD = tempfile.TemporaryDirectory(prefix="witness-")


@cache
def _witness_program() -> Path:
    program, source = Path(_BUILD.name, "witness"), Path(__file__).with_name("witness.c")
    subprocess.run(["cc", "-O2", "-o", program, source, "-lssl", "-lcrypto"], check=True)
    return program


@dataclass(frozen=True)
class Witness:
    url: str
    log: Path

    def truth(self) -> pl.DataFrame:
        """Once it has stopped: seq, arrival_ns, first_token_ns, last_token_ns (Unix times), body_bytes, tokens."""
        return pl.read_csv(self.log)


@contextmanager
def witness(folder: Path, *, ttft_ms=50, itl_ms=10, end_ms=0, pem=None, seconds=600) -> Iterator[Witness]:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    log = folder / "truth.csv"
    options = {"--ttft-ms": ttft_ms, "--itl-ms": itl_ms, "--end-ms": end_ms, "--log": log, "--seconds": seconds}
    words = [str(word) for pair in (options | ({"--pem": pem} if pem else {})).items() for word in pair]
    with subprocess.Popen([_witness_program(), *words], stdout=subprocess.PIPE) as server:
        try:
            yield Witness(f"{'https' if pem else 'http'}://127.0.0.1:{int(server.stdout.readline())}", log)
        finally:
            server.terminate()


def certificate(folder: Path) -> Path:
    """A key and certificate for the witness. Their authority is `ca.pem` beside them."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "key.pem")
    return folder / "key.pem"


def poisson(rate: float, seconds: float, input_tokens=500, output_tokens=200, seed=0) -> pl.DataFrame:
    arrivals = np.sort(np.random.default_rng(seed).uniform(0, seconds * 1e9, round(rate * seconds)))
    arrival_ns = (arrivals - arrivals[0]).astype(np.int64)
    return pl.DataFrame({"arrival_ns": arrival_ns}).with_columns(input_tokens=input_tokens, output_tokens=output_tokens)


@dataclass(frozen=True)
class Usage:
    started_unix_ns: int
    seconds: float
    peak_mb: float  # of the command and all its children together
    stdout: str


def run_measured(command: list, *, limit_s=600, statuses=(0,), cwd=None) -> Usage:
    """Run a command, and sample its memory (resident) twice a second."""
    started_ns, peak_kb = time.time_ns(), 0
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err, cwd=cwd, start_new_session=True)
        while True:
            try:
                process.wait(0.5)
                break
            except subprocess.TimeoutExpired:
                peak_kb = max(peak_kb, _resident_kb(process.pid))
                if time.time_ns() - started_ns > limit_s * 1e9:
                    os.killpg(process.pid, 9)
        out.seek(0)
        err.seek(0)
        if process.returncode not in statuses:
            raise RuntimeError(f"{command[0]} ended with {process.returncode}:\n{err.read()[-2000:]}")
        return Usage(started_ns, (time.time_ns() - started_ns) / 1e9, peak_kb / 1024, out.read())


def _resident_kb(pid: int) -> int:
    try:
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize() // 1024
        children = [
            child for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
        ]
    except OSError:
        return 0
    return own + sum(_resident_kb(int(child)) for child in children)


def p99_ms(values_ns) -> float:
    return float(np.quantile(np.asarray(values_ns), 0.99)) / 1e6


def errors(run: Path, truth: pl.DataFrame) -> dict:
    """A tracekit run against the truth, request by request. Lateness is absolute: no offset is forgiven."""
    from tracekit.run.read import open_run

    opened = open_run(run)
    truth = truth.select(pl.format("w-{}", "seq").alias("response_id"), pl.exclude("seq").name.prefix("true_"))
    requests = opened.requests.collect()
    both = requests.join(truth, on="response_id")
    ttft, true_ttft = both["first_token_ns"] - both["sent_ns"], both["true_first_token_ns"] - both["true_arrival_ns"]
    zero_ns = opened.info.start_unix_ns
    tokens = opened.chunks.filter(kind="text").select(pl.len(), (pl.col("gap_ns") == 0).mean()).collect().row(0)
    return {
        "ok": f"{(requests['status'] == 'ok').sum()}/{requests.height}",
        "lateness_ms": p99_ms(both["true_arrival_ns"] - zero_ns - both["released_ns"]),
        "ttft_error_ms": p99_ms((ttft - true_ttft).abs()),
        "last_token_error_ms": p99_ms((both["last_token_ns"] + zero_ns - both["true_last_token_ns"]).abs()),
        "chunks_missing": both["true_tokens"].sum() - tokens[0],
        "shared_stamps_%": 100 * (tokens[1] or 0),
        "cpu_us_per_chunk": sum(worker.cpu_ns for worker in opened.info.workers) / 1e3 / tokens[0],
    }


def show(rows: list[dict]) -> None:
    with pl.Config(tbl_formatting="MARKDOWN", tbl_hide_column_data_types=True, tbl_hide_dataframe_shape=True,
                   tbl_cols=-1, tbl_rows=-1, tbl_width_chars=250, fmt_str_lengths=80, float_precision=3):  # fmt: skip
        print(pl.DataFrame(rows, infer_schema_length=None))
