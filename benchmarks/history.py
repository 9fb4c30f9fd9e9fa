"""The time of `tracekit report` on a year of nightly runs.

Usage: python -m benchmarks.history [RUNS [REQUESTS]]
"""

import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.report import make_run, measure

_CHUNKS_A_REQUEST = 200


def main(runs=365, requests=1000):
    with tempfile.TemporaryDirectory() as scratch:
        first, year = Path(scratch, "first"), Path(scratch, "year")
        make_run(first, requests * _CHUNKS_A_REQUEST, _CHUNKS_A_REQUEST)
        for night in range(runs):
            shutil.copytree(first, year / str(night))
        print(f"{runs} runs of {requests:,} requests and {requests * _CHUNKS_A_REQUEST:,} chunks")
        print("table:", measure("report", year))
        print("with an SLO and a page:", measure("report", year, "--slo", "ttft_p99<60s", "--html", year / "year.html"))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
