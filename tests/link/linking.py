from contextlib import closing

from tracekit.content.messages import tokens_by_length
from tracekit.link.linker import link_on_disk


def link_calls(calls, count_tokens=tokens_by_length):
    """The calls' trace as a frame, with time beginning at the first."""
    with closing(link_on_disk(calls, count_tokens, set())) as journal:
        journal.start_at_zero()
        return journal.frame()
