"""Where packets come from: a pipe that is still being written, or files."""

import fcntl
import heapq
import os
import select
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

import pyarrow as pa

from tracekit.recorder.sniffer.pcap import DamagedCaptureError, Packet, PacketSplitter, is_capture

_READ_BYTES = 1 << 20
_FILE_READ_BYTES = 1 << 16  # small, since many files can be open at once
_BATCH_PACKETS = 256
_WAIT_S = 0.05
_FEW_BYTES, _GATHER_S = 1 << 16, 0.01  # after so small a read, more is let gather: each read has a fixed cost
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}


class PacketPipe:
    def __init__(self, fd: int) -> None:
        self._fd, self._splitter = fd, PacketSplitter()
        self.has_ended = False
        self.was_empty = False  # at the last read
        self.damage = ""
        with suppress(OSError):  # it may be no pipe
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _READ_BYTES)

    def read(self) -> list[Packet]:
        """The packets that have come, after a short wait if there are none."""
        packets: list[Packet] = []
        self.was_empty = not select.select([self._fd], [], [], _WAIT_S)[0]
        if self.was_empty:
            return packets
        data = os.read(self._fd, _READ_BYTES)
        try:
            packets += self._splitter.feed(data)
        except DamagedCaptureError as error:
            self.damage = str(error)
        self.has_ended = not data or bool(self.damage)
        if len(data) < _FEW_BYTES:
            time.sleep(_GATHER_S)
        return packets


def is_capture_file(path: Path) -> bool:
    try:
        with _open(path) as stream:
            return is_capture(stream.read(12))
    except (OSError, pa.ArrowException):
        return False


def packets_in(paths: Sequence[Path], faults: list[str]) -> Iterator[list[Packet]]:
    """The packets of all the files, merged by time, in batches. What ended a file early is added to `faults`."""
    files = [chain.from_iterable(_file_packets(path, faults)) for path in paths]
    packets = files[0] if len(files) == 1 else heapq.merge(*files, key=itemgetter(0))
    return iter(lambda: list(islice(packets, _BATCH_PACKETS)), [])


def _file_packets(path: Path, faults: list[str]) -> Iterator[list[Packet]]:
    splitter, packets = PacketSplitter(), list[Packet]()
    try:
        with _open(path) as stream:
            while data := stream.read(_FILE_READ_BYTES):
                packets += splitter.feed(data)
                yield packets
                packets = []
    except DamagedCaptureError as error:
        faults.append(f"{path} {error}, and was read up to there")
        yield packets
    except (OSError, pa.ArrowException) as error:
        faults.append(f"{path} could not be read to its end: {getattr(error, 'strerror', None) or error}")
    else:
        if splitter.is_inside_a_record:
            faults.append(f"{path} is cut short, and was read up to there")


def _open(path: Path) -> pa.NativeFile:
    with path.open("rb") as file:
        return pa.input_stream(path, _CODECS.get(file.read(2)))
