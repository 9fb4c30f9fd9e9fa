"""A server on a real socket whose every byte a test can choose."""

import json
import socket
import struct
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def delta(finish=None, **fields):
    return {"id": "r", "choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def usage(prompt, output):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": output}}


def framed(*events):
    texts = [event if isinstance(event, bytes) else b"data: %b\n\n" % json.dumps(event).encode() for event in events]
    return b"".join(b"%x\r\n%b\r\n" % (len(text), text) for text in texts)


class Call(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.path.partition("?")[0].endswith("/models") and self.server.models is not None:
            self.json({"data": self.server.models})
        elif self.path in self.server.pages:
            self.server.gets.append((self.path, self.headers))
            self.json(next(self.server.pages[self.path]))
        else:
            self.json({"error": "not found"}, 404)

    def do_POST(self):
        label = self.headers.get("X-Request-Id", "")
        self.id = int(label.rpartition("-")[2]) if label.count("-") == 2 else None  # None outside the run
        if self.id in self.server.unread:
            return self.server.unread[self.id](self)
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        seen = self.server.calls if self.id is not None else self.server.others
        seen.append(Seen(self))
        return (self.server.script if self.id is not None else self.server.probe_script)(self)

    def log_message(self, *_):
        pass

    def raw(self, data):
        self.wfile.write(data)

    def json(self, body, status=200):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.raw(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(data), data))

    def start(self, *events):
        self.raw(STREAM_HEAD + framed(*events))

    def events(self, *events):
        self.raw(framed(*events))

    def end(self, *events):
        self.raw(framed(*events, b"data: [DONE]\n\n") + b"0\r\n\r\n")

    def hang_up(self):
        self.close_connection = True

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.rfile.close()
        self.connection.close()
        self.hang_up()

    def wait_for_close(self):
        self.rfile.read()
        self.hang_up()

    def answer(self, word=" live"):
        """A healthy reply. A word is a token; the template adds 7 tokens, and 3 a message."""
        count = self.body.get("max_tokens") or self.body.get("max_completion_tokens") or 3
        self.start(delta(role="assistant", content=""), *[delta(content=word)] * count)
        self.end(delta("length"), usage(prompt_tokens(self.body), count))


def prompt_tokens(body):
    return 7 + sum(3 + len(str(message.get("content") or "").split()) for message in body.get("messages", []))


class Seen:
    def __init__(self, call):
        self.id, self.path, self.headers, self.body, self.peer = (
            call.id,
            call.path,
            call.headers,
            call.body,
            call.client_address,
        )

    @property
    def texts(self):
        return [message["content"] for message in self.body["messages"]]


class Scripted(ThreadingHTTPServer):
    request_queue_size = 1024
    block_on_close = False

    def __init__(
        self, script=Call.answer, *, probe_script=Call.answer, models=({"id": "m"},), host="127.0.0.1", port=0, tls=None
    ):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), Call)
        self.script, self.probe_script, self.models, self._tls = script, probe_script, models, tls
        self.calls, self.others, self.unread, self._connections = [], [], {}, []
        self.pages, self.gets = {}, []  # for each path, an iterator of what a GET answers
        self.url = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        for connection in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def finish_request(self, request, address):
        self._connections.append(request)
        with suppress(OSError, ValueError):
            super().finish_request(self._tls.wrap_socket(request, server_side=True) if self._tls else request, address)

    def by_id(self):
        return {call.id: call for call in self.calls}
