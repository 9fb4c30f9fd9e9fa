"""The part of guest.py that runs inside the guest. It sets the clock and fills disks, so it runs nowhere else."""

import base64
import http.client
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import polars as pl

from tracekit.common.units import MS, SECOND
from tracekit.run.read import open_run

SERVER, PROXY = 8000, 8700
STEPS_NS = [sign * size for size in (MS, SECOND, 3600 * SECOND) for sign in (-1, 1, 1, -1)]
WRITES = Path("writes.jsonl")
failures = []


def expect(holds, promise):
    print(f"  {'ok  ' if holds else 'FAIL'} {promise}")
    failures.extend([] if holds else [promise])


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"nothing happened in {seconds} s")
        time.sleep(0.1)


def witnessed_serve(padding):
    """`tracekit serve` with longer tokens, noting on the monotonic clock when each write began and ended."""
    from aiohttp import web

    from tracekit.__main__ import main
    from tracekit.sim.answers import ChatAnswer

    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))  # or the reader that a write wakes would lengthen it
    write, token, log = web.StreamResponse.write, ChatAnswer.token, WRITES.open("a", buffering=1)
    noise = base64.b64encode(os.urandom(padding)).decode()[:padding]

    async def noted_write(response, data):
        before_ns = time.monotonic_ns()
        await write(response, data)
        after_ns, label = time.monotonic_ns(), response._req.headers.get("X-Request-Id", "")
        if label.count("-") == 2 and (number := label.rpartition("-")[2]).isdigit():  # not a probe
            print(json.dumps({"id": int(number), "before_ns": before_ns, "after_ns": after_ns}), file=log)

    web.StreamResponse.write, ChatAnswer.token = noted_write, lambda answer, word: token(answer, word + noise)
    main()


class Command(subprocess.Popen):
    """A tracekit command, with the peak memory of its process and of its children."""

    def __init__(self, words, start=("-m", "tracekit")):
        self.out, self.err = (Path(f"{words.split()[0]}.{name}") for name in ("out", "err"))
        self.own_mb = self.child_mb = 0
        with self.out.open("w") as out, self.err.open("w") as err:
            super().__init__([sys.executable, *start, *words.split()], stdout=out, stderr=err, process_group=0)

    def __exit__(self, kind, *_):
        if kind:
            print(self.err.read_text()[-1500:])
        self.kill()
        self.wait()

    def says(self, words):
        return words in self.err.read_text()

    def children(self):
        return [int(pid) for pid in Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()]

    def sample(self):
        def resident_mb(pid):
            return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) >> 8

        with suppress(OSError):
            self.own_mb = max(self.own_mb, resident_mb(self.pid))
            self.child_mb = max([self.child_mb, *map(resident_mb, self.children())])
        return self.own_mb, self.child_mb


def call(port, spaces=0):
    """One chat request: when it began, when its first byte came, and whether the reply was whole."""
    body = {"messages": [{"role": "user", "content": os.urandom(2000).hex()}], "max_tokens": 3, "stream": True}
    data, connection = json.dumps(body).encode() + b" " * spaces, http.client.HTTPConnection("127.0.0.1", port, 30)
    began_ns = time.monotonic_ns()
    connection.request("POST", "/v1/chat/completions", data)
    with connection.getresponse() as reply:
        first, first_ns = reply.read(1), time.monotonic_ns()
        is_whole = (first + reply.read()).endswith(b"[DONE]\n\n")
    return {"began_ns": began_ns, "first_ns": first_ns, "ended_ns": time.monotonic_ns(), "whole": is_whole}


@contextmanager
def serving(options="", padding=0):
    WRITES.write_text("")
    with Command(f"serve --port {SERVER} {options}", (__file__, "witness", str(padding))) as server:
        until(lambda: server.says(str(SERVER)))
        yield


@contextmanager
def recording(trace):
    with Command(f"record --upstream 127.0.0.1:{SERVER} --port {PROXY} -o {trace}") as recorder:
        until(lambda: recorder.says("OPENAI_BASE_URL"))
        yield recorder


def replaying(run, requests, gap_ms, tokens, options=""):
    rows = pl.DataFrame({"arrival_ns": [number * gap_ms * MS for number in range(requests)]})
    rows.with_columns(input_tokens=100, output_tokens=tokens).write_parquet("load.parquet")
    return Command(f"replay load.parquet --url 127.0.0.1:{SERVER} -o {run} --json {options}")


def has_begun():
    return WRITES.stat().st_size > 0


@contextmanager
def stepping(steps_ns, pause_s):
    taken, over = [], threading.Event()

    def step():
        for step_ns in itertools.cycle(steps_ns):
            if over.wait(pause_s):
                return
            time.clock_settime_ns(time.CLOCK_REALTIME, time.time_ns() + step_ns)
            taken.append(step_ns)

    thread = threading.Thread(target=step)
    thread.start()
    try:
        yield taken
    finally:
        over.set()
        thread.join()


@contextmanager
def between(first, last):
    subprocess.run(first.split(), check=True)
    try:
        yield
    finally:
        subprocess.run(last.split(), check=True)


def frozen():
    return between("/busybox fsfreeze --freeze frozen", "/busybox fsfreeze --unfreeze frozen")


def slowed():
    """qemu throttles this disk, which the page cache hides until it is mounted `sync`."""
    return between("/busybox mount -o remount,sync /guest/slow", "/busybox mount -o remount,async /guest/slow")


@contextmanager
def filled():
    with open("full/ballast", "wb", buffering=0) as ballast:
        for size in (1 << 20, 1024, 1024):
            with suppress(OSError):
                while True:
                    ballast.write(bytes(size))
            os.sync()  # which gives back blocks that were only set aside
    try:
        yield
    finally:
        os.unlink("full/ballast")


def tables(run):
    opened = open_run(run)
    chunks = opened.chunks.filter(kind="text").select("id", "seq", "at_ns", "read_ns", "gap_ns")
    return opened.info, opened.requests.sort("id").collect(), chunks.sort("id", "seq").collect()


def expect_whole(requests, chunks, count, tokens):
    kinds = dict(requests["error_kind"].drop_nulls().value_counts().rows())
    ok = (requests["status"] == "ok").sum()
    expect(ok == count and chunks.height == count * tokens, f"{ok}/{count} ok, {chunks.height} tokens, errors: {kinds}")
    times = ("due_ns", "sent_ns", "first_token_ns", "last_token_ns", "end_ns")
    negative = sum((requests[end] < requests[start]).sum() for start, end in itertools.pairwise(times))
    expect(not negative and not (chunks["gap_ns"] < 0).any(), "no time is negative")


def expect_right_or_flagged(requests, chunks, within_ms, most_flagged):
    """Compares first and last tokens with the server's writes, and gives the run's zero on the monotonic clock."""
    writes = pl.read_ndjson(WRITES).with_columns(token=pl.int_range(pl.len()).over("id"))
    both = chunks.with_columns(token=pl.int_range(pl.len()).over("id")).join(writes, on=["id", "token"])
    # On loopback a packet is stamped during the write, so the zero is where most stamps fit that.
    lows, highs = both["before_ns"] - both["at_ns"], both["after_ns"] - both["at_ns"]
    zero_ns = max(lows, key=lambda low: ((lows <= low) & (highs >= low)).sum())
    # A last token may take the stamp of its ending, within 2% of the decode time. One read at a step has no stamp.
    grace_ns = pl.when(pl.col("token") > 0).then(12 * MS).when(pl.col("at_ns") == pl.col("read_ns")).then(5 * MS)
    both = both.with_columns(error_ns=pl.max_horizontal(lows - zero_ns, zero_ns - highs - grace_ns.otherwise(0), 0))
    trusted = both.join(requests.filter(~pl.col("flagged")), on="id", how="semi")
    ends = trusted.filter(pl.col("token").is_in([0, both["token"].max()]))
    worst_ms, flagged = (ends["error_ns"].max() or 0) / MS, requests["flagged"].sum()
    expect(flagged <= most_flagged, f"{flagged} are flagged")
    expect(worst_ms < within_ms, f"the rest have first and last tokens within {worst_ms:.3f} ms of the server's writes")
    waited_s = ((trusted["after_ns"] - trusted["before_ns"]).max() or 0) / SECOND
    expect(waited_s < 5, f"and kept the server waiting for at most {waited_s:.1f} s")
    return zero_ns


def clock_replay():
    count, tokens = 20, 4
    with serving("--prefill-speed 100 --decode-speed 5"):  # a TTFT of 1.2 s, and 200 ms between tokens
        for name, at_start_ns in (("forwards", 3600 * SECOND), ("backwards", -3600 * SECOND)):
            WRITES.write_text("")
            with replaying(name, count, 2000, tokens, "--timeout 10s") as replay:
                until(replay.children)
                with stepping([at_start_ns], 0.005) as early:
                    until(has_begun, 90)
                with stepping(STEPS_NS, 0.23) as steps:
                    replay.wait(120)
            _, requests, chunks = tables(name)
            print(f"  {len(early)} steps of 1 h {name} up to the first token, then {len(steps)} of all sizes")
            late_ms = (requests["sent_ns"] - requests["arrival_ns"]).abs().max() / MS
            expect(late_ms < 500, f"each was sent within {late_ms:.0f} ms of its time")
            expect_whole(requests, chunks, count, tokens)
            zero_ns = expect_right_or_flagged(requests, chunks, 0.3, count / 2)
            firsts_ns = pl.read_ndjson(WRITES).group_by("id").first().sort("id")["before_ns"] - zero_ns
            ttft_s = (firsts_ns - requests["arrival_ns"]) / SECOND
            said = f"the server's first tokens came {ttft_s.min():.2f} to {ttft_s.max():.2f} s after the trace's times"
            expect(ttft_s.is_between(1.1, 2).all(), said)


def clock_record():
    with serving("--prefill-speed 300 --decode-speed 5"), ExitStack() as stack:
        steps = stack.enter_context(stepping(STEPS_NS, 0.23))
        recorder = stack.enter_context(recording("clock.parquet"))
        calls = pl.DataFrame([call(PROXY) for _ in range(30)])
        recorder.send_signal(signal.SIGINT)
        recorder.wait(60)
    rows = pl.read_parquet("clock.parquet")
    expect(calls["whole"].all() and rows["status"].to_list() == ["ok"] * 30, f"30 recorded through {len(steps)} steps")
    seen = {"arrival_ns": calls["began_ns"], "ttft_ns": calls["first_ns"] - calls["began_ns"]}
    for name, truth in (seen | {"duration_ns": calls["ended_ns"] - calls["began_ns"]}).items():
        errors_ms = (rows[name] - truth) / MS
        worst_ms = (errors_ms - (errors_ms.median() if name == "arrival_ns" else 0)).abs().max()
        expect(worst_ms < 500 and rows[name].min() >= 0, f"{name} is within {worst_ms:.0f} ms of the caller's")


def replay_past_the_cap(run, hindered):
    """Each token is 100 kB of noise, which is logged twice: 384 MB of parts in all, at up to 8 MB a second."""
    count, tokens, options = 24, 80, "--concurrency 4 --timeout 10s"
    with serving("--decode-speed 10", 100_000), replaying(run, count, 0, tokens, options) as replay:
        until(has_begun)
        driver_mb, worker_mb = replay.sample()
        with hindered:  # until the server has had nothing to do for longer than the timeout
            until(lambda: replay.sample() and time.time() - WRITES.stat().st_mtime > 15, 200)
        until(lambda: not (replay.sample() and replay.children()) or Path(run, ".requests.new").exists(), 200)
        grown = replay.own_mb - driver_mb, replay.child_mb - worker_mb
        replay.wait(200)
    info, requests, chunks = tables(run)
    expect(replay.returncode == 0 and info.ended == "complete", f"status {replay.returncode}, {info.ended}")
    expect(grown[0] < 150 and 100 < grown[1] < 340, "the driver grew by {} MB and the worker by {} MB".format(*grown))
    expect_whole(requests, chunks, count, tokens)
    expect_right_or_flagged(requests, chunks, 500, count)
    verdict = json.loads(replay.out.read_text())["verdict"]["client"]
    expect(verdict == "behind", f"the report says {verdict}")
    shutil.rmtree(run)


def frozen_replay():
    replay_past_the_cap("frozen/run", frozen())


def slow_replay():
    replay_past_the_cap("slow/run", slowed())


def expect_losses_told(recorder, calls, trace):
    lost = len(calls) - pl.read_parquet(trace).height
    expect(all(one["whole"] for one in calls), f"all {len(calls)} replies passed whole")
    expect(lost and recorder.says(f"Requests not recorded: {lost}."), f"it tells of the {lost} that were not recorded")


def frozen_record():
    with serving(), recording("frozen/trace.parquet") as recorder:
        calls = [call(PROXY)]
        before_mb = sum(recorder.sample())
        with frozen():
            for _ in range(120):  # 960 MB, against a backlog of at most 512 MB
                calls.append(call(PROXY, 8 << 20))
                grown_mb = sum(recorder.sample()) - before_mb
            expect(recorder.says("unrecorded"), "it says at once that requests pass unrecorded")
        recorder.send_signal(signal.SIGINT)
        recorder.wait(200)
    expect(grown_mb < 700, f"it grew by {grown_mb} MB")
    expect_losses_told(recorder, calls, "frozen/trace.parquet")


def full_replay():
    with serving("--decode-speed 20", 2000), replaying("full/run", 600, 500, 10) as replay:
        until(lambda: WRITES.read_text().count("\n") > 150)
        had = open_run("full/run").requests.collect().height
        with filled():
            replay.wait(60)
    info, requests, chunks = tables("full/run")
    expect((replay.returncode, info.ended) == (1, "disk_full"), f"status {replay.returncode}, {info.ended}")
    expect(replay.says("No space left on device") and not replay.says("Traceback"), f"it says: {info.error}")
    ok = requests.filter(status="ok")
    reported = json.loads(replay.out.read_text())["requests"]["ok"]
    expect(0 < had <= ok.height == reported, f"it had {had} requests, and reports {reported}")
    expect(chunks["id"].is_in(ok["id"].implode()).sum() == 10 * ok.height, "each of them has all its chunks")


def full_record():
    with serving():
        with recording("full/freed.parquet") as recorder:
            calls = [call(PROXY) for _ in range(5)]
            with filled():
                calls += [call(PROXY) for _ in range(10)]
                until(lambda: recorder.says("No space left on device"), 20)
            calls += [call(PROXY) for _ in range(5)]
            recorder.send_signal(signal.SIGINT)
            recorder.wait(60)
        expect_losses_told(recorder, calls, "full/freed.parquet")
        expect(pl.read_parquet("full/freed.parquet").height >= 10, "it records again once there is room")
        with recording("full/still.parquet") as recorder:
            calls = [call(PROXY) for _ in range(5)]
            with filled():
                calls += [call(PROXY) for _ in range(10)]
                recorder.send_signal(signal.SIGINT)
                recorder.wait(60)
    expect(recorder.returncode and recorder.says("is safe in"), "stopped on a full disk, it names its journal")
    with Command("import full/still.parquet.journal -o saved.parquet") as importer:
        importer.wait(60)
    expect(pl.read_parquet("saved.parquet").height >= 5, "import reads that")
    expect_losses_told(recorder, calls, "saved.parquet")


if __name__ == "__main__":
    if "tracekit_guest" not in Path("/proc/cmdline").read_text().split():
        sys.exit("This runs only inside the guest. Start it with guest.py.")
    if sys.argv[1] == "witness":
        _, _, padding, *sys.argv[1:] = sys.argv
        witnessed_serve(int(padding))
    for check in sys.argv[1:]:
        print(check)
        try:
            globals()[check]()
        except Exception:
            expect(False, traceback.format_exc())
    print(f"Promises that failed: {len(failures)}." if failures else "Every promise held.")
    time.sleep(0.5)  # for the console, since the guest ends with this process
