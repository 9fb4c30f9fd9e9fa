"""An upstream that keeps what it is sent, and answers with the bytes that a test gives it."""

import json
import queue
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OPENING = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"
HANG, CLOSE = object(), object()


def frame(text=None, finish=None):
    choice = {"delta": {"content": text}, "finish_reason": finish}
    return f"data: {json.dumps({'choices': [choice]})}\n\n".encode()


USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":11,"completion_tokens":2}}\n\n'
DONE = b"data: [DONE]\n\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def whole(body, status=b"200 OK", headers=b""):
    return b"HTTP/1.1 %b\r\n%bContent-Length: %d\r\n\r\n%b" % (status, headers, len(body), body)


def answer(text="Hello"):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return json.dumps({"choices": [choice], "usage": {"prompt_tokens": 11, "completion_tokens": 2}}).encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers and (
            piece := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]
        ):
            body += piece
        self.server.requests.put((self.requestline, self.headers.items(), body))
        for step in self.server.scripts.pop(0) if self.server.scripts else [whole(answer())]:
            if step is HANG:
                with suppress(OSError):
                    self.rfile.read(1)
                self.server.hung_up.set()
            if step in (HANG, CLOSE):
                self.close_connection = True
            elif isinstance(step, threading.Event):
                step.wait(30)
            elif callable(step):
                step()
            else:
                self.wfile.write(step)

    do_GET = do_POST = do_PUT = do_HEAD = serve


@contextmanager
def scripted_upstream():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.scripts, server.requests, server.hung_up = [], queue.Queue(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
