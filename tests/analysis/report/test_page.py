import html
import shutil
import subprocess

import numpy as np
import polars as pl
import pytest

import tracekit
from testbed.queues import closed_loop, even_chunks, write_run

NAME = "</script><b>x<!--"


@pytest.fixture
def run(tmp_path):
    rows = closed_loop(np.arange(30) / 2, 3, 1, 0.2, 4).with_columns(
        session=pl.lit(NAME) + pl.col("session"),
        group=pl.lit(NAME),
        cached_tokens=50,
        status=pl.when(pl.col("id") == 5).then(pl.lit("failed")).otherwise("status"),
        error=pl.lit("bad prompt: PRIVATE-PROMPT"),
    )
    server = {
        "at_ns": [10**9, 2 * 10**9] * 2,
        "url": [NAME, NAME, "b", "b"],
        "waiting": [0, 1] * 2,
        "kv_usage": [0.5] * 4,
    }
    return write_run(tmp_path / "run", rows, even_chunks(rows, "PRIVATE-REPLY"), server)


def test_a_page_holds_text_only_when_asked(run, tmp_path):
    page = tmp_path / "page.html"
    tracekit.report(run, html=page, by="group")
    assert "PRIVATE-" not in page.read_text() and NAME not in page.read_text()
    tracekit.report(run, html=page, with_text=True, force=True)
    assert "PRIVATE-REPLY" in page.read_text() and "PRIVATE-PROMPT" in page.read_text()


def test_force_replaces_only_a_page_of_ours(run, tmp_path):
    ours, theirs = tmp_path / "ours.html", tmp_path / "theirs.html"
    tracekit.report(run, html=ours)
    theirs.write_text("<!doctype html>mine")
    for page, force in ((ours, False), (theirs, True), (run / "run.json", True), (run, True)):
        with pytest.raises(tracekit.InputError):
            tracekit.report(run, html=page, force=force)
    assert theirs.read_text() == "<!doctype html>mine"


def test_a_reply_of_many_chunks_is_thinned(tmp_path):
    rows = closed_loop([0], 1, 1, 1000).with_columns(output_chunks=600_000)
    tracekit.report(write_run(tmp_path / "run", rows), html=tmp_path / "page.html")
    assert "of its 600,000 chunks are drawn" in (tmp_path / "page.html").read_text()
    assert (tmp_path / "page.html").stat().st_size < 10**7


CLICK = """<script type="module">
while (!document.body.dataset.drawn) await new Promise((go) => setTimeout(go, 50));
const sessions = [...document.querySelectorAll(".plot")].at(-2);
sessions.emit("plotly_click", { points: [{ customdata: 1 }] });
</script>"""


@pytest.mark.rig
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_with_no_network_draws_every_chart_and_shows_names_as_text(run, tmp_path):
    page = tmp_path / "page.html"
    tracekit.report(run, html=page, by="group")
    page.write_text(page.read_text() + CLICK)
    offline = ("--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking")
    command = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path / 'profile'}", *offline]
    command += ["--enable-logging=stderr", "--virtual-time-budget=20000", "--dump-dom", page.as_uri()]
    browser = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True)
    shown = browser.stdout.partition('<script type="application/json"')[0]
    assert "CONSOLE" not in browser.stderr
    assert 'data-drawn="13"' in shown and shown.count('class="cartesianlayer"') == 13
    assert f">{html.escape(NAME)}s0</text>" in shown and f"<td>{html.escape(NAME)}</td>" in shown
    assert f"Session {html.escape(NAME)}s0, turn 2, ok" in shown
