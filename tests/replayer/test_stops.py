"""A replay that is interrupted, killed, paused or starved."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pytest

from tests.replayer.scripted import Scripted, delta, usage
from tracekit.common.units import MS, SECOND
from tracekit.replayer.http import clock
from tracekit.run.read import open_run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the workers through /proc")


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def children(process):
    return [
        int(pid)
        for task in Path(f"/proc/{process.pid}/task").iterdir()
        for pid in (task / "children").read_text().split()
    ]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@contextmanager
def replaying(folder, arrivals, *options, limits=()):
    pl.DataFrame({"arrival_ns": arrivals, "input_tokens": 40, "output_tokens": 4}).write_parquet(folder / "t.parquet")
    limit = "".join(f"resource.setrlimit({name}, ({most}, {most}));" for name, most in limits)
    command = [
        sys.executable,
        "-c",
        f"import resource, tracekit.__main__ as cli; {limit} cli.main()",
        "replay",
        "t.parquet",
        "-o",
        "run",
        "--json",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, *options], cwd=folder, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, status):
    out, err = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in err) == (status, False), err
    return json.loads(out), err


def second_one_hangs(call):
    return (call.start(delta(content="a")), call.wait_for_close()) if call.id == 1 else call.answer()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_and_reports_all_that_was_done(tmp_path, number):
    with (
        Scripted(second_one_hangs) as server,
        replaying(tmp_path, [0, 0, 3600 * SECOND], "--url", server.url) as process,
    ):
        until(lambda: (tmp_path / "run/server").exists() and open_run(tmp_path / "run").requests.collect().height)
        os.killpg(process.pid, number)
        report, _ = finish(process, 130)
    assert [report["requests"][key] for key in ("total", "ok", "cancelled")] == [2, 1, 1]
    assert open_run(tmp_path / "run").info.ended == "interrupted"


@pytest.mark.parametrize(
    "mishap",
    [
        "import polars as pl; pl.List.__init__ = interrupt; pl.Series([[1]]).dtype",
        "import time; type('Dropped', (), {'__del__': interrupt})(); time.sleep(20)",
    ],
)
def test_an_interrupt_inside_a_library_or_a_finalizer_is_still_one(mishap):
    program = f"""
import signal, tracekit.cli, tracekit.__main__
def interrupt(*_): signal.raise_signal(signal.SIGTERM)
def app(**_): {mishap}
tracekit.cli.app = app
tracekit.__main__.main()"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 130


def test_a_killed_run_is_readable_says_so_and_leaves_no_process(tmp_path, cli):
    with replaying(tmp_path, [0, 3600 * SECOND]) as process:
        until(lambda: (tmp_path / "run/server").exists() and open_run(tmp_path / "run").requests.collect().height)
        left = children(process)
        assert len(left) == 2, "the worker and the simulated server"
    until(lambda: not any(map(is_alive, left)))
    assert "cut short" in cli("report", "run").stdout
    cli("replay", "t.parquet", "-o", "run", "--force", "--duration", "1s")


def test_a_worker_that_dies_leaves_a_run_that_names_what_it_took(tmp_path):
    with Scripted(lambda call: call.wait_for_close()) as server:  # noqa: SIM117
        with replaying(tmp_path, [0] * 4, "--url", server.url, "--workers", "2") as process:
            until(lambda: len(server.calls) == 4)
            os.kill(max(children(process)), signal.SIGKILL)
            finish(process, 1)
    run = open_run(tmp_path / "run")
    (lost,) = [worker.lost_requests for worker in run.info.workers if worker.died]
    assert (run.info.ended, len(lost), sorted([*lost, *run.requests.collect()["id"]])) == (
        "worker_died",
        2,
        [0, 1, 2, 3],
    )


def test_a_pause_is_no_timeout_and_each_time_is_right_or_flagged(tmp_path):
    paused = []

    def script(call):
        until(lambda: paused)
        call.start(delta(content="a"))
        if call.id == 0:  # these bytes will lie unread together with the first token
            time.sleep(0.3)
            call.end(delta(content="b"), delta("stop"), usage(9, 2))
        else:
            until(lambda: len(paused) > 1)
            call.end(delta("stop"), usage(9, 1))

    with Scripted(script) as server, replaying(tmp_path, [0, 0], "--url", server.url, "--timeout", "60s") as process:
        until(lambda: len(server.calls) == 2)
        os.killpg(process.pid, signal.SIGSTOP)
        time.sleep(0.1)
        paused.append(True)
        time.sleep(1)
        os.killpg(process.pid, signal.SIGCONT)
        time.sleep(0.5)
        paused.append(True)
        report, _ = finish(process, 0)
    run = open_run(tmp_path / "run")
    assert run.requests.sort("id").select("status", "flagged").collect().rows() == [("ok", True), ("ok", False)]
    lone = run.chunks.filter(id=1, seq=0).collect().row(0, named=True)
    assert lone["read_ns"] - lone["at_ns"] > 300 * MS, "the kernel's stamp stays true while the process is stopped"
    assert report["verdict"]["client"] == "behind"


def test_a_step_of_the_wall_clock_is_followed(monkeypatch):
    run_clock = clock.Clock()
    before = run_clock.wall_zero_ns
    monkeypatch.setattr(clock, "time_ns", lambda: time.time_ns() - 3600 * SECOND)
    until(lambda: run_clock.checked_now() > 0 and run_clock.stepped_ns > 0)
    assert run_clock.wall_zero_ns == pytest.approx(before - 3600 * SECOND, abs=MS, rel=0)


def test_running_out_of_files_is_the_clients_fault(tmp_path):
    limits = [(resource.RLIMIT_NOFILE, 64)]
    with Scripted(lambda call: (time.sleep(1), call.answer())) as server:  # noqa: SIM117
        with replaying(tmp_path, [0] * 100, "--url", server.url, limits=limits) as process:
            report, _ = finish(process, 0)
    assert set(open_run(tmp_path / "run").requests.collect()["error_kind"]) == {None, "client_out_of_files"}
    assert report["verdict"]["client"] == "behind"


def test_a_disk_that_takes_no_more_stops_the_run_with_what_it_had(tmp_path):
    def script(call):
        call.start(delta(content=os.urandom(200_000 if call.id else 1).hex()))
        call.end(delta("stop"))

    limits = [(resource.RLIMIT_FSIZE, 100_000)]
    with (
        Scripted(script) as server,
        replaying(tmp_path, [0, 1500 * MS, 3600 * SECOND], "--url", server.url, limits=limits) as process,
    ):
        report, said = finish(process, 1)
    assert ("could not be written" in said, report["requests"]["ok"] > 0) == (True, True)
    assert open_run(tmp_path / "run").info.ended == "disk_full"
