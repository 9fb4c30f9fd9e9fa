"""Fuzzes the SSE framer and the reply decoders. It needs atheris, and is not part of the test run.

python tests/fuzz/wire.py -max_total_time=120 CORPUS_FOLDER [FOLDER_OF_SSE_FILES]
"""

import sys

import atheris
import pyarrow as pa

with atheris.instrument_imports(include=["tracekit"]):
    from tracekit.common.jsonio import dumps
    from tracekit.wire.apis import APIS
    from tracekit.wire.body import BodyReader


def decode(api, pieces):
    body = BodyReader(api)
    chunks = [chunk for piece in pieces for chunk in body.feed(piece)] + body.close()
    reply = body.reply
    # All that is logged must be storable.
    pa.array(
        [*(chunk[1] for chunk in chunks), reply.response_id, reply.finish_reason, *(body.fault() or ())], pa.string()
    )
    counts = [reply.input_tokens, reply.output_tokens, reply.first_chunk_tokens(reply.estimated_output_tokens())]
    pa.array([*(chunk[2] for chunk in chunks), *counts, reply.choices], pa.int64())
    return chunks, body.fault(), dumps(reply.messages())


def one_input(data):
    step = len(data) % 61 + 1
    for api in APIS.values():
        assert decode(api, [data]) == decode(api, [data[at : at + step] for at in range(0, len(data), step)])


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
