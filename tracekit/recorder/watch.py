"""Watches a recording until it should end: runs the user's program, and shows the count and any trouble."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from tracekit.common.errors import InputError
from tracekit.common.progress import ProgressLine
from tracekit.common.terminal import notice
from tracekit.common.units import SECOND
from tracekit.recorder.recording import Recording

_TICK_S = 0.05
_GRACE_S = 3


def watch(
    recording: Recording,
    variables: Mapping[str, str],
    command: Sequence[str],
    duration_ns: int | None,
    most: int | None,
) -> int:
    """Returns the program's exit status, or 0 if there is none or the recording ended first."""
    deadline = time.monotonic() + (duration_ns / SECOND if duration_ns else float("inf"))
    with (
        running(command, variables, recording.guard) as program,
        _Progress(recording, in_place=not command) as progress,
    ):
        while time.monotonic() < deadline and recording.tally.recorded != most:
            if program and (status := program.poll()) is not None:
                return status
            progress.tick()
        recording.proxy.recording = False
        if recording.proxy.in_flight:
            progress.say(f"Waiting for {recording.proxy.in_flight:,} requests in flight. Ctrl-C cuts them short.")
        while recording.proxy.in_flight:
            progress.tick()
    return 0


@contextmanager
def running(
    command: Sequence[str], variables: Mapping[str, str], guard: Callable[[int], None] = lambda _: None
) -> Iterator[subprocess.Popen[bytes] | None]:
    if not command:
        yield None
        return
    direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
    env = {**variables, "no_proxy": direct, "NO_PROXY": direct} if variables else {}
    # In a group of its own, all that it starts can be ended with it; but it could not read from a terminal.
    apart = not any(map(os.isatty, (0, 1, 2)))
    try:
        program = subprocess.Popen(command, env=os.environ | env, process_group=0 if apart else None)
    except OSError as error:
        raise InputError(f"{command[0]} cannot be run: {error.strerror}. Check the command after --.") from None
    target = -program.pid if apart else program.pid
    try:
        guard(target)
        yield program
    finally:
        try:
            if program.poll() is None:
                os.kill(target, signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    program.wait(_GRACE_S)
        finally:
            if program.poll() is None:
                os.kill(target, signal.SIGKILL)
                program.wait()
            guard(0)


class _Progress:
    def __init__(self, recording: Recording, *, in_place: bool) -> None:
        self._recording = recording
        self._line = ProgressLine(may_redraw=in_place)
        self._said = {""}

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._line.clear()

    def tick(self) -> None:
        time.sleep(_TICK_S)
        recording, tally = self._recording, self._recording.tally
        stopped = "" if recording.is_writing else "The writing process died. Traffic still passes, unrecorded."
        behind = "The writing process is behind, so some requests pass unrecorded." if recording.dropped else ""
        for problem in {tally.problem, recording.proxy.problem, stopped or behind} - self._said:
            self._said.add(problem)
            self.say(problem)
        lost = f", {count:,} not recorded" if (count := tally.lost + recording.dropped) else ""
        self._line.show(f"{tally.recorded:,} recorded, {recording.proxy.in_flight:,} in flight{lost}")

    def say(self, message: str) -> None:
        self._line.clear()
        with suppress(OSError):  # a log on a full disk must not stop the traffic
            notice(message)
