"""Writes the files beside this one from the code: python schemas/generate.py"""

import json
from pathlib import Path

import msgspec

from tracekit.common.columns import describe
from tracekit.run import schema as run
from tracekit.sim.twin import Twin
from tracekit.trace import schema as trace
from tracekit.workloads.spec import Workload


def schemas() -> dict[str, str]:
    run_info = msgspec.json.schema(run.RunInfo)
    del run_info["$defs"]["RunInfo"]["properties"]["tracekit_version"]["default"]
    twin = msgspec.json.schema(Twin)
    del twin["$defs"]["Twin"]["properties"]["tracekit_version"]["default"]
    contents = {
        "trace.columns.json": {"format_version": trace.FORMAT_VERSION, "columns": describe(trace.COLUMNS)},
        **{
            f"{table}.columns.json": {"format_version": run.FORMAT_VERSION, "columns": describe(columns)}
            for table, columns in run.TABLES.items()
        },
        "run.schema.json": run_info,
        "twin.schema.json": twin,
        "workload.schema.json": msgspec.json.schema(Workload),
    }
    return {name: json.dumps(content, indent=2) + "\n" for name, content in contents.items()}


if __name__ == "__main__":
    for name, text in schemas().items():
        Path(__file__).with_name(name).write_text(text)
