import json

import pytest


@pytest.fixture
def twin_file(tmp_path):
    """Writes a twin whose step takes 10 ms, and 0.1 ms more for each token after the first."""

    def write(about=None, **engine):
        path = tmp_path / "twin.json"
        path.write_text(json.dumps({"engine": {"step_ms": {"by_tokens": {1: 10, 101: 20}}} | engine} | (about or {})))
        return path

    return write
