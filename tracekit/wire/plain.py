"""A second decoder, for frames that carry output and nothing else, which is nearly every frame of a stream.

An API may describe such a frame as a `PlainFrame`. Any other frame fails to fit, and takes the ordinary path.
A run of 16 takes about a third of the CPU that it takes one by one; benchmarks/decoders.py measures it.
"""

from typing import NamedTuple

from msgspec import Struct


class PlainRun(NamedTuple):
    kind: str
    texts: list[str]
    totals: list[int]  # running usage, where frames have it


class PlainFrame(Struct, kw_only=True, gc=False):
    error: None = None
