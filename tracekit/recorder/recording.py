"""A running recorder: the proxy on a thread of its own, and the writer that it feeds."""

import asyncio
import gc
import socket
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import msgspec
import uvloop

from tracekit.common.children import start_module
from tracekit.common.errors import TracekitError
from tracekit.common.framing import frame_head
from tracekit.link.capture import Capture
from tracekit.recorder.proxy import Proxy
from tracekit.recorder.writer import Message, RecordingCounts, WriterSettings

_MOST_BACKLOG_BYTES = 512 << 20


class Recording:
    """The caller's thread stays free for signals, and may already be running an event loop."""

    def __init__(self, settings: WriterSettings, make_proxy: Callable[[Callable[[Capture], None]], Proxy]) -> None:
        self.proxy = make_proxy(lambda capture: self._send((capture, None)))
        self.dropped = 0  # before they reached the writer
        self.tally = RecordingCounts()
        self._loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
        self._stop = asyncio.Event()
        self._thread: threading.Thread | None = None
        self._writer = start_module(
            "tracekit.recorder.writer",
            msgspec.json.encode(settings),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            settings={
                "PYTHONHASHSEED": "random",  # hashes of users' text go to the disk
                "SQLITE_TMPDIR": str(Path(settings.journal).resolve().parent),  # /tmp may be memory
            },
            process_group=0,  # it outlasts Ctrl-C, to write down what is left
        )
        assert self._writer.stdin and self._writer.stdout
        self._to_writer, self._from_writer = self._writer.stdin, self._writer.stdout

    def start(self, listener: socket.socket) -> None:
        if not self._from_writer.readline():
            raise TracekitError("The recorder's writing process did not start.")
        started: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(listener, started), daemon=True)
        self._thread.start()
        started.result()

    def guard(self, process: int) -> None:
        """Have this process ended if the recorder is killed; 0 takes that back."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._send, (None, process))

    @property
    def is_writing(self) -> bool:
        return self._writer.poll() is None

    def stop(self) -> None:
        """Cuts the requests in flight, and returns once all is in the journal. It can be called again."""
        if self._thread:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()
        else:
            self._to_writer.close()
            self._from_writer.close()
        self._writer.wait()

    def _run(self, listener: socket.socket, started: Future[None]) -> None:
        gc.freeze()  # a full collection would walk every imported module, with all streams waiting
        try:
            self._loop.run_until_complete(self._serve(listener, started))
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)
        finally:
            gc.unfreeze()
            self._to_writer.close()
            self._loop.close()

    async def _serve(self, listener: socket.socket, started: Future[None]) -> None:
        self._pipe, _ = await self._loop.connect_write_pipe(asyncio.Protocol, self._to_writer)
        news = asyncio.StreamReader()
        await self._loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(news), self._from_writer)
        listening = asyncio.create_task(self._listen(news))
        async with self.proxy.serving(listener):
            started.set_result(None)
            await self._stop.wait()
        self._pipe.close()
        await listening

    async def _listen(self, news: asyncio.StreamReader) -> None:
        async for line in news:
            self.tally = msgspec.json.decode(line, type=RecordingCounts)

    def _send(self, message: Message) -> None:
        if self._pipe.is_closing() or self._pipe.get_write_buffer_size() > _MOST_BACKLOG_BYTES:
            self.dropped += message[0] is not None
        else:
            self._pipe.write(frame_head(message))
