"""The process that decodes, links and journals what the proxy captured, so that none of this delays the traffic.

It reads captures from standard input until that closes, which it does however the proxy ends, and writes its counts
to standard output whenever there is news.
"""

import os
import secrets
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from io import BufferedReader
from pathlib import Path
from typing import Literal, cast

import msgspec

from tracekit.common.framing import FrameReader
from tracekit.common.scratch import Scratch
from tracekit.content.blocks import BlockEncoder
from tracekit.link.capture import Capture, to_call
from tracekit.link.journal import JournalWriter
from tracekit.link.linker import Linker
from tracekit.link.replies import RecordedReply
from tracekit.recorder.run_log import RunLog
from tracekit.run.schema import RecordingInfo
from tracekit.trace.ids import key_of
from tracekit.wire.apis import APIS

_READ_BYTES = 1 << 16  # what a pipe holds
_REMEMBERED_BYTES = 32 << 20  # in memory; older conversations go to the disk
_REMEMBERED_DISK_BYTES = 1 << 30


class WriterSettings(msgspec.Struct, frozen=True):
    journal: str
    text: bool = True
    sample: float = 1.0
    max_requests: int | None = None
    session_header: str | None = None
    by: Literal["wire", "proxy"] = "proxy"
    run: str | None = None  # a folder
    replica_header: str | None = None


class RecordingCounts(msgspec.Struct):
    recorded: int = 0
    lost: int = 0
    without_prompt: dict[str, int] = {}  # by route: the POSTs that only looked like LLM calls
    credentials: set[str] = set()  # the names of the fields that held them, and were left out
    problem: str = ""


Message = tuple[Capture | None, int | None]
"""A capture; or the process to end if the proxy dies, negative for a group and 0 for none."""


class CaptureWriter:
    def __init__(self, settings: WriterSettings, journal: JournalWriter, scratch: Scratch) -> None:
        self.tally, self._settings, self._journal, self._scratch = RecordingCounts(), settings, journal, scratch
        self._key = secrets.token_bytes(32)
        self._encoder = BlockEncoder(self._key, scratch)
        self._linker = Linker(
            scratch,
            can_be_base=lambda request: settings.text or self._encoder.knows(request),
            keep_text=settings.text,
            credentials=self.tally.credentials,
        )
        self.run_log: RunLog | None = None
        if settings.run:
            recording = RecordingInfo(by=settings.by, sample=settings.sample)
            self.run_log = RunLog(
                Path(settings.run), recording, text=settings.text, replica_header=settings.replica_header
            )

    def close(self) -> None:
        if self.run_log:
            self.run_log.close()
        self._journal.close()
        self._scratch.close()

    def take(self, capture: Capture) -> None:
        if self.tally.recorded == self._settings.max_requests:
            return
        try:
            self._record(capture)
            if self._scratch.problem:
                self.tally.problem = (
                    f"Conversations that have paused will go on as new sessions: {self._scratch.problem}."
                )
            return
        except OSError as error:
            reason = f"{self._settings.journal} could not be written: {error.strerror}"
        except Exception as error:  # one odd request must not end the recording, and its text must not be shown
            reason = str(error) if type(error) is ValueError else f"it could not be read ({type(error).__name__})"
        self._linker.forget(capture.number)
        self.tally.lost += 1
        self.tally.problem = f"A request passed through unrecorded: {reason}."

    def _record(self, capture: Capture) -> None:
        reply = RecordedReply(capture)
        if (call := to_call(capture, self._settings.session_header, reply)) is None:
            route = f"{APIS[capture.api].path} (no prompt)"
            self.tally.without_prompt[route] = self.tally.without_prompt.get(route, 0) + 1
            return
        row = self._linker.add(call, capture.number)
        if self._settings.sample < 1 and self._keyed(row["session"]) % 10**9 >= self._settings.sample * 10**9:
            return
        if not self._settings.text:
            names = {name: row[name] and str(self._keyed(row[name])) for name in ("session", "model")}
            row = self._encoder.convert_row(row) | names
        # A proxy that stops cuts its calls short. On the wire they go on unseen, so no trace can say how they ended.
        is_in_trace = not (capture.unfinished and self._settings.by == "wire")
        if is_in_trace:
            self._journal.append(row)
            self.tally.recorded += 1
        else:
            self._linker.forget(capture.number)
        if self.run_log:
            self.run_log.add(capture, reply, row, is_in_trace=is_in_trace)
            self.tally.problem = self.run_log.problem or self.tally.problem

    def _keyed(self, name: str) -> int:
        return key_of(self._key + name.encode())


def open_writer(settings: WriterSettings) -> CaptureWriter:
    return CaptureWriter(
        settings, JournalWriter(Path(settings.journal)), Scratch(_REMEMBERED_BYTES, _REMEMBERED_DISK_BYTES)
    )


def _messages(stream: BufferedReader) -> Iterator[Message]:
    reader = FrameReader[Message](Message)
    while data := stream.read1(_READ_BYTES):
        for message, _ in reader.feed(data):
            yield message


def _tell(tally: RecordingCounts) -> None:
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), msgspec.json.encode(tally) + b"\n")


def main(settings: WriterSettings) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.SIG_IGN)
    os.nice(5)
    if sys.platform == "linux":
        with suppress(OSError):  # so that waking up never takes the proxy's core from it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    command = 0
    with closing(open_writer(settings)) as writer:
        _tell(writer.tally)
        for capture, process in _messages(cast(BufferedReader, sys.stdin.buffer)):
            if capture:
                writer.take(capture)
                _tell(writer.tally)
            else:
                command = process or 0
    if command:
        with suppress(OSError):
            os.kill(command, signal.SIGTERM)


if __name__ == "__main__":
    main(msgspec.json.decode(sys.argv[1], type=WriterSettings))
