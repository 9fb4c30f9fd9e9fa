"""The highest load that one worker holds, beside that of a loop that only reads, in one run.

python benchmarks/limit.py [--before PYTHON] [--span LOWEST HIGHEST]

The load is the ladder's. It is held when at most 1% of chunks share a stamp, p99 lateness is under 2 ms and the p99
error in TTFT is under 0.1 ms. The loop that only reads sends ready-made requests on connections that are already open,
and calls epoll and recvmsg_into; only its shared stamps count. --before names a Python with another tracekit.
"""

import argparse
import json
import select
import socket
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from rig import certificate, errors, poisson, run_measured, show, witness

OUTPUT_TOKENS = 200
SECONDS = 6
OPEN_FOR_S = 2.5  # a reply takes 2.05 s, after which its connection is free again
STEPS = 4  # four halvings of the default span, as a ratio, leave 9%
TRIES = 2  # or one pause of the machine would send the search the wrong way
SO_TIMESTAMPNS = 35


def only_reading(rate, folder):
    arrivals_ns = poisson(rate / OUTPUT_TOKENS, SECONDS)["arrival_ns"].to_list()
    body = json.dumps({"messages": [], "stream": True, "max_tokens": OUTPUT_TOKENS}, separators=(",", ":")).encode()
    request = b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    buffers, stamp_space, reads = [bytearray(1 << 16)], socket.CMSG_SPACE(16), 0
    with witness(folder) as server, select.epoll() as epoll:
        address = "127.0.0.1", urlsplit(server.url).port
        connections = [socket.create_connection(address) for _ in range(int(1.3 * OPEN_FOR_S * rate / OUTPUT_TOKENS))]
        receivers = {connection.fileno(): connection.recvmsg_into for connection in connections}
        for connection in connections:
            connection.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
            epoll.register(connection, select.EPOLLIN)
        sent, zero_ns = 0, time.monotonic_ns()
        while (now_ns := time.monotonic_ns() - zero_ns) < (SECONDS + OPEN_FOR_S) * 1e9:
            while sent < len(arrivals_ns) and arrivals_ns[sent] <= now_ns:
                connections[sent % len(connections)].send(request)
                sent += 1
            ready = epoll.poll(0.001, 64)
            reads += len(ready)
            for descriptor, _ in ready:
                receivers[descriptor](buffers, stamp_space)
    for connection in connections:
        connection.close()
    chunks = server.truth()["tokens"].sum()
    if chunks < sent * OUTPUT_TOKENS:  # the witness fell behind, so a connection was still busy at its next turn
        return {"held": False}
    # The headers of each reply come in a read of their own.
    shared = max(1 - (reads - sent) / chunks, 0)
    return {"shared_stamps_%": 100 * shared, "held": shared <= 0.01}


def replaying(python, rate, folder, *, tls=False):
    poisson(rate / OUTPUT_TOKENS, SECONDS).write_parquet(folder / "trace.parquet")
    with witness(folder, pem=certificate(folder) if tls else None) as server:
        options = ["--url", server.url, "--workers", 1, "-o", "run", *(["--ca-file", "ca.pem"] if tls else [])]
        run_measured([python, "-m", "tracekit", "replay", "trace.parquet", *options], cwd=folder, statuses=(0, 1))
    found = errors(folder / "run", server.truth())
    is_held = found["shared_stamps_%"] <= 1 and found["lateness_ms"] < 2 and found["ttft_error_ms"] < 0.1
    return found | {"held": is_held and not found["chunks_missing"]}


def highest_held(loops, lowest, highest):
    """The loops take turns, so that a slow spell of the machine falls on all of them."""
    spans, tried = dict.fromkeys(loops, (lowest, highest)), []
    for _ in range(STEPS):
        for name, loop in loops.items():
            held, failed = spans[name]
            rate = int(round((held * failed) ** 0.5, -3))
            for _ in range(TRIES):
                with tempfile.TemporaryDirectory() as scratch:
                    tried.append({"loop": name, "chunks/s": rate, **loop(rate, Path(scratch))})
                if tried[-1]["held"]:
                    break
            spans[name] = (rate, failed) if tried[-1]["held"] else (held, rate)
    show(tried)
    return {name: held if held > lowest else None for name, (held, _) in spans.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--before")
    parser.add_argument("--span", type=int, nargs=2, default=[45_000, 180_000], metavar="CHUNKS_PER_S")
    given = parser.parse_args()
    loops = {"only reading": only_reading, "tracekit": partial(replaying, sys.executable)}
    loops["tracekit over TLS"] = partial(replaying, sys.executable, tls=True)
    if given.before:
        loops["before"] = partial(replaying, given.before)
    limits = highest_held(loops, *given.span)
    floor = limits["only reading"]
    show([{"loop": name, "chunks/s": held, "share": held and floor and held / floor} for name, held in limits.items()])
