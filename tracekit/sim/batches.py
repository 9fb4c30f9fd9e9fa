"""The simulated server's answers to embeddings and rerank requests, as if from small models on a GPU of their own."""

import base64
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracekit.common.jsonio import Json, dumps
from tracekit.common.units import MS, US
from tracekit.sim.model import RefusedError, count_tokens
from tracekit.wire.apis.batches import BatchApi
from tracekit.wire.values import count

_FIXED_NS, _TOKEN_NS = 5 * MS, 10 * US  # about a 100M encoder on one GPU
_SPECIAL_TOKENS = 2  # around each text
_DIMENSIONS, _MOST_DIMENSIONS = 384, 8192
_MOST_TEXTS = 2048  # as at OpenAI


@dataclass(frozen=True)
class BatchAnswer:
    body: Json
    duration_ns: int


def batch_ns(tokens: int) -> int:
    return _FIXED_NS + tokens * _TOKEN_NS


def answer_batch(api: BatchApi, body: Json, model: str, context_tokens: int) -> BatchAnswer:
    """The vectors and the scores depend only on the texts."""
    messages, _, options = api.split(body)
    query, texts = (messages[:1], messages[1:]) if api.has_query else ([], messages)
    if not 1 <= len(texts) <= _MOST_TEXTS:
        raise RefusedError(f"{api.messages_field} must have from 1 to {_MOST_TEXTS} texts.")

    def length(message: Any) -> int:
        return api.counted_tokens([message]) or count_tokens(api.read(message).text, context_tokens)

    tokens = sum(map(length, texts)) + len(texts) * (sum(map(length, query)) + _SPECIAL_TOKENS)
    seeds = [zlib.crc32(dumps([query, text])) for text in texts]
    results = _ranked(seeds, options) if api.has_query else _embedded(seeds, options)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return BatchAnswer({"model": model, **results, "usage": usage}, batch_ns(tokens))


def _ranked(seeds: list[int], options: Json) -> Json:
    order = sorted(range(len(seeds)), key=lambda index: -seeds[index])[: count(options.get("top_n")) or None]
    return {"id": "rerank", "results": [{"index": index, "relevance_score": seeds[index] / 2**32} for index in order]}


def _embedded(seeds: list[int], options: Json) -> Json:
    dimensions = count(options.get("dimensions")) or _DIMENSIONS
    if dimensions > _MOST_DIMENSIONS:
        raise RefusedError(f"dimensions must be at most {_MOST_DIMENSIONS}.")
    data = []
    for index, seed in enumerate(seeds):
        vector = np.random.default_rng(seed).standard_normal(dimensions, np.float32)
        vector /= np.linalg.norm(vector)
        as_base64 = options.get("encoding_format") == "base64"
        embedding = base64.b64encode(vector.tobytes()).decode() if as_base64 else vector.tolist()
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    return {"object": "list", "data": data}
