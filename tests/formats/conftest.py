import json

import pytest

import tracekit


@pytest.fixture
def imported(tmp_path):
    """Imports text, bytes or a list of JSON records, and gives the trace and the summary."""

    def run(*contents, name="log", **options):
        paths = [tmp_path / f"{number}-{name}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            if isinstance(content, list):
                content = "".join(json.dumps(record) + "\n" for record in content)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        summary = tracekit.import_trace(paths, tmp_path / "trace.parquet", force=True, **options)
        return tracekit.read_trace(summary), summary

    return run
