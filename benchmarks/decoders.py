"""What wire/plain.py saves: CPU time to decode and log a chunk, with it and without, by the chunks held per stream.

python benchmarks/decoders.py
"""

import json
import time

from tracekit.replayer.http.exchange import Exchange
from tracekit.replayer.worker.requests import Request
from tracekit.run.schema import CHUNKS
from tracekit.wire.apis import APIS
from tracekit.wire.body import BodyReader

STREAM_CHUNKS, STREAMS, ROUNDS = 512, 20, 5
HELD = (4, 16, 64)  # a stream's reads are held for 400 ms, so this is its tokens/s times 0.4


def vllm_chat(tokens):
    choice = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": None, "token_ids": None}
    usage = {"prompt_tokens": 900, "total_tokens": 900 + tokens, "completion_tokens": tokens}
    frame = {"id": "chatcmpl-" + "a" * 16, "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return b"data: %b\n\n" % json.dumps(frame | {"choices": [choice], "usage": usage}, separators=",:").encode()


def messages(_):
    frame = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": " word"}}
    return b"event: content_block_delta\ndata: %b\n\n" % json.dumps(frame, separators=",:").encode()


def one_by_one(exchange, pieces):
    for piece in pieces:
        exchange.take_read(exchange.body.feed(piece), 1, 1, 0, stamped=True)


def together(exchange, pieces):
    ones = [1] * len(pieces)
    exchange.take_plain(exchange.body.feed_plain(pieces), ones, ones, ones, ones)


def us_per_chunk(api, frame, decode, held):
    first, *pieces = (frame(tokens) for tokens in range(1, STREAM_CHUNKS + 2))
    began = time.process_time()
    for _ in range(STREAMS):
        exchange = Exchange(Request(APIS[api], 0, b"", b""), [[] for _ in CHUNKS])
        exchange.body = BodyReader(APIS[api])
        one_by_one(exchange, [first])
        for at in range(0, STREAM_CHUNKS, held):
            decode(exchange, pieces[at : at + held])
    return (time.process_time() - began) * 1e6 / (STREAMS * STREAM_CHUNKS)


if __name__ == "__main__":
    print("| API | Chunks held | One by one, µs | With plain.py, µs |\n|---|---:|---:|---:|")
    for api, frame in (("chat", vllm_chat), ("messages", messages)):
        for held in HELD:
            slow, quick = (
                min(us_per_chunk(api, frame, decode, held) for _ in range(ROUNDS)) for decode in (one_by_one, together)
            )
            print(f"| {api} | {held} | {slow:.1f} | {quick:.1f} |")
