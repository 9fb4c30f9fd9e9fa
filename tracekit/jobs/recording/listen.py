"""Records traffic from its packets: live from tcpdump or standard input, or from capture files."""

import gc
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from tracekit.analysis.render.view import counted
from tracekit.common.errors import InputError, TracekitError
from tracekit.common.jsonio import storable
from tracekit.common.progress import ProgressLine
from tracekit.common.sockets import allow_open_files
from tracekit.common.terminal import notice
from tracekit.common.units import SECOND
from tracekit.jobs.interrupts import Interrupts
from tracekit.jobs.recording.run import finish_run
from tracekit.jobs.recording.traffic import (
    RecordingPlan,
    journal_kept_on_error,
    open_journal,
    say_what_was_written,
    seal_journal,
)
from tracekit.recorder.sniffer.listener import Listener
from tracekit.recorder.sniffer.sources import PacketPipe, is_capture_file, packets_in
from tracekit.recorder.sniffer.tcpdump import Tcpdump, dropped_packets
from tracekit.recorder.unrecorded import unrecorded_summary
from tracekit.recorder.watch import running
from tracekit.recorder.writer import open_writer

STANDARD_INPUT = "-"
_OBJECTS_PER_COLLECTION = 50_000
_HANDOVER_S = 1.2  # the kernel hands packets to tcpdump at least once a second


class CapturesRead(NamedTuple):
    rows: pl.DataFrame
    counts: Counter[str]  # what was left out, by kind
    notes: list[str]


def listen(path: Path, sniff: int | str, *, command: Sequence[str] = (), **options: Any) -> None:
    """Record the traffic to a port, or with "-" that in a capture on standard input. The options are a plan's."""
    plan, port = RecordingPlan(path, by="wire", command=command, **options), _port(sniff, command)
    with Interrupts() as interrupts, ExitStack() as stack:
        tcpdump = stack.enter_context(closing(Tcpdump(port))) if port else None
        pipe = PacketPipe(tcpdump.fileno() if tcpdump else sys.stdin.fileno())
        open_journal(plan)
        interrupts.defer_first()
        stack.enter_context(_rare_collections())
        notice(
            f"Listening to {f'port {port}' if port else 'standard input'}." + ("" if command else " Stop with Ctrl-C.")
        )
        listener = Listener(stack.enter_context(closing(open_writer(plan.settings))))
        try:
            status = _Listening(listener, pipe, tcpdump, plan, interrupts).until_the_end()
        finally:
            listener.close()
            was_written = _seal(listener, plan, _troubles(listener, pipe, tcpdump))
    if interrupts.came:
        raise KeyboardInterrupt
    if status:
        raise TracekitError(f"{plan.command[0]} ended with status {status}.")
    if pipe.damage and not listener.reader.packets:
        raise InputError(f'Standard input {pipe.damage}. Pipe in the output of "tcpdump -U -w -".')
    if not was_written:
        raise TracekitError(f"Nothing was recorded. {listener.why_nothing()}")


def capture_files(paths: Sequence[Path], *, named: bool) -> list[Path]:
    """The pcap and pcapng files at these paths or in these folders. With `named`, the user said that all are."""
    found = {path: sorted(path.iterdir()) if path.is_dir() else [path] for path in paths}
    captures = {
        path: [file for file in files if file.is_file() and is_capture_file(file)] for path, files in found.items()
    }
    other = next((path for path, files in captures.items() if not files), None)
    if other and named:
        raise InputError(f"{other} is not a pcap or pcapng file. Leave out --format.")
    if other and any(captures.values()):
        raise InputError(
            f'{other} is not a packet capture, and others are. Import it alone; "tracekit transform" merges.'
        )
    return [file for files in captures.values() for file in files]


def import_captures(
    paths: Sequence[Path], path: Path, *, run: Path | None, replica_header: str | None, no_text: bool
) -> CapturesRead:
    """Writes the trace of pcap or pcapng files, to claimed paths. The files may be parts of one capture."""
    plan = RecordingPlan(path, by="wire", run=run, replica_header=replica_header, no_text=no_text)
    plan.origin = {"command": "import", "formats": ["pcap"], "text": not no_text}
    plan.origin |= {} if no_text else {"files": [storable(file.name) for file in paths]}
    allow_open_files()
    open_journal(plan)
    faults: list[str] = []
    try:
        with closing(open_writer(plan.settings)) as writer:
            listener = Listener(writer)
            for packets in packets_in(paths, faults):
                listener.take(packets)
            listener.close()
        if not (rows := seal_journal(plan)).height:
            reasons = " ".join([*(f"{fault}." for fault in faults), listener.why_nothing()])
            raise InputError(
                f"{paths[0]}{' and the other files have' if paths[1:] else ' has'} no LLM calls. {reasons}"
            )
    finally:
        plan.journal.unlink(missing_ok=True)  # the capture is still there to be read again
    notes = [*faults, *listener.advice(), *listener.about_the_servers(), *_finish_run(listener, plan)]
    unrecorded = {f"POSTs to {route}, left out": count for route, count in listener.unrecorded().items()}
    return CapturesRead(rows, Counter(listener.counts() | unrecorded), notes)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """A read makes thousands of tuples, none in a cycle, and collecting every 700 took a twentieth of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _port(sniff: int | str, command: Sequence[str]) -> int | None:
    if sniff == STANDARD_INPUT:
        if command:
            raise InputError("A command after -- would read the packets of --sniff -. Use --sniff PORT.")
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("--sniff - reads packets from a pipe: tcpdump -U -w - ... | tracekit record --sniff -")
        return None
    if not (str(sniff).isdecimal() and len(str(sniff)) <= 5 and 1 <= int(sniff) <= 65535):
        raise InputError(
            f'--sniff: {sniff!r} is not a port, such as 8000, or - for standard input. "tracekit import" reads a file.'
        )
    return int(sniff)


class _Listening:
    """Reads packets until the recording should end. They come up to a second after they were sent."""

    def __init__(
        self, listener: Listener, pipe: PacketPipe, tcpdump: Tcpdump | None, plan: RecordingPlan, interrupts: Interrupts
    ) -> None:
        self._listener, self._pipe, self._tcpdump, self._plan = listener, pipe, tcpdump, plan
        self._interrupts = interrupts
        self._line = ProgressLine(may_redraw=not plan.command)
        self._said: set[str] = set()
        self._began_at = time.monotonic()
        listener.last_for(plan.duration_ns, from_ns=time.time_ns() if tcpdump else None)

    def until_the_end(self) -> int:
        """Returns the program's exit status, or 0 if there is none or the recording ended first."""
        calls, status = self._listener.calls, None
        try:
            with running(self._plan.command, {}) as program:
                self._read_while(lambda: not self._is_time_up() and (program is None or program.poll() is None))
                status = program.poll() if program else None
                if status is None and self._is_time_up() and calls.in_flight and not self._should_stop():
                    self._say(f"Waiting for {counted(calls.in_flight, 'request')} in flight. Ctrl-C stops at once.")
                    self._read_while(lambda: calls.in_flight > 0)
            self._read_the_rest()
        finally:
            self._line.clear()
        return status or 0

    def _is_time_up(self) -> bool:
        """By the packets' clock, or on a quiet port by this machine's."""
        seconds = (self._plan.duration_ns or math.inf) / SECOND + _HANDOVER_S
        if self._pipe.was_empty and time.monotonic() - self._began_at > seconds:
            self._listener.calls.until_ns = 0
        return self._listener.reader.now_ns >= self._listener.calls.until_ns

    def _should_stop(self) -> bool:
        return self._interrupts.came or self._is_full()

    def _is_full(self) -> bool:
        return self._listener.writer.tally.recorded == self._plan.settings.max_requests

    def _read_while(self, goes_on: Callable[[], bool]) -> None:
        while goes_on() and not (self._pipe.has_ended or self._should_stop()):
            self._read()

    def _read_the_rest(self) -> None:
        """What was sent before this moment, and is still in the kernel or the pipe."""
        calls, reader = self._listener.calls, self._listener.reader
        if self._is_full() or (self._is_time_up() and not calls.in_flight):
            return
        handed_over_at = time.monotonic() + _HANDOVER_S
        # Packets from elsewhere have a clock of their own, so only this machine's tcpdump can be read up to a moment.
        stop_ns = time.time_ns() if self._tcpdump else math.inf
        calls.until_ns = min(calls.until_ns, stop_ns)
        while not self._pipe.has_ended and reader.now_ns < stop_ns:
            self._read()
            if time.monotonic() > handed_over_at and (self._pipe.was_empty or not self._tcpdump):
                break

    def _read(self) -> None:
        listener, packets = self._listener, self._pipe.read()
        listener.take(packets)
        for advice in listener.advice():
            self._say(advice)
        lost = f", {listener.lost:,} not recorded" if listener.lost else ""
        self._line.show(f"{listener.writer.tally.recorded:,} recorded, {listener.calls.in_flight:,} in flight{lost}")

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._line.clear()
            notice(message)


def _troubles(listener: Listener, pipe: PacketPipe, tcpdump: Tcpdump | None) -> list[str]:
    troubles = [f"{what[0].upper()}{what[1:]}: {count:,}." for what, count in listener.counts().items()]
    if pipe.damage and listener.reader.packets:
        troubles.append(f"The stream of packets {pipe.damage}, and was read up to there.")
    if tcpdump:
        last_words = tcpdump.close()
        if pipe.has_ended:
            troubles.append(f"tcpdump ended early. {' '.join(last_words.split())[-300:]}")
        elif dropped := dropped_packets(last_words):
            troubles.append(f"Packets that the kernel dropped, as the listener was behind: {dropped:,}.")
    if unrecorded := listener.unrecorded():
        troubles.append(unrecorded_summary(unrecorded))
    if credentials := sorted(listener.writer.tally.credentials):
        troubles.append(f"Left out the credentials in {', '.join(credentials)}.")
    return troubles + listener.about_the_servers()


def _seal(listener: Listener, plan: RecordingPlan, troubles: list[str]) -> bool:
    listener.writer.close()
    for trouble in troubles:
        notice(trouble)
    with journal_kept_on_error(plan):
        rows = seal_journal(plan)
    if rows.height:
        say_what_was_written(plan, rows)
        for note in _finish_run(listener, plan):
            notice(note)
    return rows.height > 0


def _finish_run(listener: Listener, plan: RecordingPlan) -> list[str]:
    if plan.run is None:
        return []
    whole_from_ns = listener.calls.whole_from_ns - (listener.first_packet_ns or 0)
    is_full = listener.writer.tally.recorded == plan.settings.max_requests
    left_calls_out = listener.calls.has_refused or is_full
    return [
        finish_run(plan.run, plan.path, lost=listener.lost, whole_from_ns=whole_from_ns, left_calls_out=left_calls_out)
    ]
