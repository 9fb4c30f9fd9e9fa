import html
import json
import re
import shutil
import subprocess

import numpy as np
import polars as pl
import pytest

import tracekit
from testbed.queues import closed_loop, even_chunks, requests, write_run
from tracekit.analysis.render.charts import log_axis
from tracekit.analysis.report.sessions import chosen_requests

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


def drawn(tmp_path, rows, *tables, **options):
    """A page's figures by title, and its data."""
    page = tmp_path / "page.html"
    tracekit.report(write_run(tmp_path / "run", rows, *tables), html=page, **options)
    text = page.read_text()
    payload = json.loads(re.search(r'id="payload">(.*?)</script>', text)[1])
    titles = re.findall("<h2>(.*?)</h2>", text.partition("</main>")[0])
    lines = [{line.get("name"): line for line in figure["data"]} for figure in payload["figures"]]
    return dict(zip(map(html.unescape, titles), lines, strict=True)), payload["data"]


def test_a_reply_of_many_chunks_is_thinned(tmp_path):
    _, data = drawn(tmp_path, closed_loop([0], 1, 1, 1000).with_columns(output_chunks=200_000))
    assert data["requests"]["chunk_count"] == [200_000]
    assert len(data["requests"]["seq"][0]) < 130_000 and data["requests"]["seq"][0][-1] == 199_999


def test_lines_break_at_an_outage_whose_failures_are_marked_and_an_slo_is_drawn(tmp_path):
    due = np.arange(300) / 5
    rows = requests(due, due + 0.1, due + 0.2, status=np.where((due >= 20) & (due < 28), "failed", "ok"))
    read_at = [second * 10**9 for second in range(60) if not 20 <= second < 28]
    server = {"at_ns": read_at, "url": ["a"] * 52, "running": [1] * 52}
    charts, _ = drawn(tmp_path, rows, None, server, slo="ttft_p99<300ms")
    for line in (charts["TTFT"]["p50"], charts["The server's queue"]["running"]):
        place = line["y"].index(None)
        assert line["x"][place - 1] < 20 and line["x"][place + 1] >= 28
    failed = charts["E2E"]["failed"]
    assert (min(failed["x"]), max(failed["x"]), sum(failed["customdata"])) == (20, pytest.approx(27.8), 40)
    assert charts["TTFT"]["ttft_p99&lt;300ms"]["y"] == [300, 300]


def test_a_sliced_page_begins_with_those_that_were_in_flight(tmp_path):
    due = np.arange(100.0)
    charts, _ = drawn(tmp_path, requests(due, due + 1, due + 9.5), start=50)
    assert charts["Concurrency"]["in flight"]["y"][0] == 10


def test_sessions_are_shown_whole_and_those_that_matter_are_never_left_out():
    assert chosen_requests(closed_loop(np.arange(60), 70, 1, 0.1, 9), []).height == 60 * 70
    rows = closed_loop(np.arange(200), 70, 1, 0.1, 9)
    chosen = chosen_requests(rows, [13_999])
    assert 13_999 in chosen["id"] and set(chosen["session"].value_counts()["count"]) == {70} and chosen.height <= 6000
    assert {2500, 2501} <= set(chosen_requests(closed_loop([0], 3000, 1, 0.1), [2500])["id"])


def test_a_log_axis_has_few_labels():
    assert [log_axis(values).get("dtick") for values in ([3, 9], [3, 90], [3, 9000], [0, None])] == [
        None,
        "D2",
        1,
        None,
    ]


CLICK = """<script type="module">
while (!document.body.dataset.drawn) await new Promise((go) => setTimeout(go, 50));
const plots = [...document.querySelectorAll(".plot")];
plots.at(-3).emit("plotly_click", { points: [{ customdata: "3" }] });
await Plotly.relayout(plots[0], { "xaxis.range": [2, 4] });
await new Promise((go) => setTimeout(go, 2000));
document.body.dataset.zoomed = plots.at(-3).layout.xaxis.range;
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
    assert shown.count('class="cartesianlayer"') == shown.count("<h2>") > 12 and 'data-zoomed="2,4"' in shown
    assert f">{html.escape(NAME)}s0</text>" in shown and f">{html.escape(NAME)}</td>" in shown
    assert "<h2>Request 3</h2>" in shown and f"<h2>Session {html.escape(NAME)}s" in shown
