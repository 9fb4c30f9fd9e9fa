"""Workers on a real Ray cluster of two nodes, each in a network namespace with no route out."""

import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

import polars as pl
import pytest

from tracekit.common.units import MS
from tracekit.replayer.driver.ray_workers import clock_offset
from tracekit.run.read import open_run

BIN = Path(sys.executable).parent
HEAD, OTHER = "10.213.0.1", "10.213.0.2"

# Notes who sent what, and answers at once.
SERVER = f"""
import json, os, time
from tests.replayer.scripted import Scripted
def note(call):
    seen = dict(run=call.headers["X-Run"], id=call.id, at_ns=time.time_ns(), peer=call.client_address[0])
    os.write(1, json.dumps(dict(seen, body=str(call.body))).encode() + b"\\n")
    call.answer()
Scripted(note, host="{HEAD}", port=8000).serve_forever()
"""


def test_the_offset_comes_from_the_quickest_ping():
    now, delays = [0], iter([(900, 100), (30, 10)] + [(500, 500)] * 100)

    def remote():
        there, back = next(delays)
        now[0] += there + back
        return now[0] - back + 5000

    assert clock_offset(remote, lambda: now[0]) == (5010, 20)


@pytest.fixture
def cluster():
    """Gives the words that run a command on the head node."""
    if os.geteuid() or not shutil.which("ip") or not (BIN / "ray").exists():
        pytest.skip("needs root, iproute2 and Ray")
    names = [f"tracekit-{uuid.uuid4().hex[:8]}" for _ in range(2)]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    def remove(name):
        subprocess.run(f"ip netns pids {name} | xargs -r kill -9; ip netns delete {name}", shell=True, check=True)

    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
        for name in names:
            ip(f"netns add {name}")
            stack.callback(remove, name)
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        settings = [
            "RAY_USAGE_STATS_ENABLED=0",
            f"RAY_TMPDIR={scratch}",
            "RAY_AUTH_MODE=token",
            f"RAY_AUTH_TOKEN={uuid.uuid4().hex}",
        ]
        inside = [["ip", "netns", "exec", name, "env", *settings] for name in names]
        roles = (
            ["--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats"],
            [f"--address={HEAD}:6379"],
        )
        for name, address in zip(names, (HEAD, OTHER), strict=True):
            for words in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {words}")
        for prefix, address, role in zip(inside, (HEAD, OTHER), roles, strict=True):
            sizes = ["--num-cpus=1", "--object-store-memory=100000000"]
            booted = ["unshare", "--time", "--monotonic=5000", "--fork"] if address == OTHER else []
            start = [BIN / "ray", "start", f"--node-ip-address={address}", *sizes, *role]
            subprocess.run([*prefix, *booted, *start], check=True)
        yield inside[0]


@pytest.mark.rig
@pytest.mark.timeout(400)
def test_two_nodes_send_the_same_requests_on_the_same_schedule_as_one_process(cluster, tmp_path):
    row = pl.int_range(200)
    trace = pl.select(
        arrival_ns=row * 25 * MS,
        parents=pl.when(row % 2 == 1).then(row - 1),
        input_tokens=40 + row % 2 * 30,
        output_tokens=5,
    )
    trace.write_parquet(tmp_path / "t.parquet")
    with (tmp_path / "seen.jsonl").open("w") as seen:
        server = subprocess.Popen([*cluster, sys.executable, "-c", SERVER], stdout=seen, cwd=Path(__file__).parents[3])
    for name, options in (("ray", ["--ray", f"{HEAD}:6379", "--workers", "2"]), ("local", [])):
        replay = [BIN / "tracekit", "replay", "t.parquet", "--url", f"{HEAD}:8000", "-o", name, "--salt", "s"]
        subprocess.run([*cluster, *replay, "--header", f"X-Run: {name}", *options], cwd=tmp_path, check=True)
    server.kill()
    server.wait()
    seen = pl.read_ndjson(tmp_path / "seen.jsonl").sort("id")
    on_ray, local, run = seen.filter(run="ray"), seen.filter(run="local"), open_run(tmp_path / "ray")
    assert set(on_ray["peer"]) == {worker.node for worker in run.info.workers} == {HEAD, OTHER}
    assert on_ray["body"].equals(local["body"])
    requests = run.requests.sort("id").collect()
    assert requests["planned_ns"].equals(trace["arrival_ns"])
    # The nodes share only this machine's wall clock, so what they logged must bracket what the server saw.
    at_ns, doubt_ns = (
        on_ray["at_ns"] - run.info.start_unix_ns,
        2 * max(worker.clock_error_ns for worker in run.info.workers),
    )
    assert (
        (requests["planned_ns"] <= requests["sent_ns"])
        & (requests["sent_ns"] - doubt_ns <= at_ns)
        & (at_ns <= requests["first_token_ns"] + doubt_ns)
    ).all()
    assert run.chunks.filter(kind="text").collect().height == 1000
