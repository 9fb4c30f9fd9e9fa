"""Makes up the texts of an embeddings or rerank request that has none."""

from collections.abc import Sequence

from tracekit.content.filler import Filler
from tracekit.content.render import Template, TraceMessage
from tracekit.trace.ids import key_of
from tracekit.wire.apis.base import Api, Encoded

_QUERY_SHARE = 0.02  # of a rerank that was logged as one length
_CONTEXT_SHARE = 0.95  # a text stays this far within the context, since its words' tokens are only an average


def generated_texts(
    api: Api,
    messages: Sequence[TraceMessage],
    filler: Filler,
    salt: str | None,
    template: Template,
    context: int | None,
) -> list[Encoded]:
    """Texts that bring the server's count to the trace's.

    A rerank's count holds its query once for each document, and a trace shares it out by the texts' lengths.
    """
    lengths: list[float] = [sum(block.tokens for block in message.blocks or ()) for message in messages]
    seeds = [(message.blocks or [])[-1].id ^ key_of(salt or "") for message in messages]
    total = sum(lengths)
    if api.has_query and len(lengths) == 1:
        lengths, seeds = [total * _QUERY_SHARE, total], [~seeds[0], seeds[0]]
    query, texts = (lengths[0], lengths[1:]) if api.has_query else (0.0, lengths)
    scale = max(total - template.per_message * len(texts), 0) / (sum(texts) + query * len(texts) or 1)
    room = context * _CONTEXT_SHARE - template.per_message if context else total
    query = min(query * scale, room / 2 if context else room)
    tokens = [query] * api.has_query + [min(text * scale, room - query) for text in texts]
    words = (max(round(each / template.per_word), 1) for each in tokens)
    return [("user", b'"%b"' % filler.text(seed, count).lstrip()) for seed, count in zip(seeds, words, strict=True)]
