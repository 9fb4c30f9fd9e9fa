"""The error in each request's TPOT, against the log of every step that the engine really made.

Usage: python -m benchmarks.tpot STEPS.csv RUN...

The log has `start_ns`, `duration_ms` and `prefill_work` for each step. The runs must be light enough that no request
was preempted, and the engine must give every running request a token in each step, as vLLM does.
"""

import re
import sys

import polars as pl

import tracekit


def errors(steps, folder):
    """As shares of the truth: the report's, and that of dividing the stream's time by the server's count."""
    run = tracekit.load_run(folder)
    ends_ms = (steps["start_ns"] - steps["start_ns"][0]) / 1e6 + steps["duration_ms"]
    prefills = steps.with_row_index("step").select("step", "prefill_work").drop_nulls()
    rows = run.requests.filter(run.metrics.is_ok(), pl.col("output_tokens") > 2).with_columns(run.metrics.tpot_ms())
    for request in rows.collect().iter_rows(named=True):
        is_its_own = pl.col("prefill_work").str.contains(re.escape(request["response_id"]) + r"\D")
        first = prefills.filter(is_its_own)["step"].max()
        later = request["output_tokens"] - 1
        truth = (ends_ms[first + later] - ends_ms[first]) / later
        tokens = request["output_tokens"] - request["first_chunk_tokens"]
        quotient = (request["last_token_ns"] - request["first_token_ns"]) / 1e6 / tokens if tokens else None
        yield [value and value / truth - 1 for value in (request["tpot_ms"], quotient)]


def main(step_log, *folders):
    steps = pl.read_csv(step_log)
    for folder in folders:
        found = pl.DataFrame(errors(steps, folder), ["reported", "plain quotient"], orient="row")
        print(f"{folder}: {found.height} requests")
        for error in found:
            if error.count():
                sizes = f"median {error.median():+.2%}, 90% within {error.abs().quantile(0.9):.2%}"
                print(f"  {error.name}: {error.null_count()} unknown, {sizes}")
            else:
                print(f"  {error.name}: all unknown")


if __name__ == "__main__":
    main(*sys.argv[1:])
