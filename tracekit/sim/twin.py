"""twin.json: what `fit` learnt of a server, how far that reaches, and how well it did."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from tracekit import __version__
from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath
from tracekit.sim.spec import Count, EngineSpec

FORMAT_VERSION = 1
_FORMAT = "tracekit-twin"

Source = Literal["server", "behaviour", "assumed"]
Error = Annotated[float, msgspec.Meta(gt=-1)]


class Seen(msgspec.Struct, frozen=True, kw_only=True):
    """The most that the fitted runs asked of one engine."""

    batch: Count  # requests decoding in one step
    context_tokens: Count  # of those requests together
    step_tokens: Count
    prompt_tokens: Count
    cache_tokens: Count  # that the KV cache is known to have held


class Backtest(msgspec.Struct, frozen=True, kw_only=True):
    """The runs' own requests, predicted with each step's time from a fit that left that part of the run out."""

    requests: int
    errors: dict[str, Error]  # predicted / measured - 1, by figure
    step_error: Error  # the median, for single steps


class Twin(msgspec.Struct, frozen=True, kw_only=True):
    """A server's engine as `tracekit fit` learnt it. One written by hand needs only `engine`."""

    format: Literal["tracekit-twin"] = "tracekit-twin"
    format_version: int = FORMAT_VERSION
    tracekit_version: str = __version__
    server: str = "generic"
    model: str | None = None
    runs: list[str] = []
    engine: EngineSpec
    sources: dict[str, Source] = {}  # where each of the engine's limits came from
    seen: Seen | None = None
    backtest: Backtest | None = None
    not_modelled: list[str] = []  # what the server does and the engine does not


class _Header(msgspec.Struct):
    format: str = _FORMAT
    format_version: int = FORMAT_VERSION


def read_twin(file: StrPath) -> Twin:
    how = '"tracekit fit RUN -o twin.json" makes one.'
    try:
        text = Path(file).read_text(encoding="utf-8-sig")
        header = msgspec.json.decode(text, type=_Header)
        if header.format != _FORMAT:
            raise InputError(f"--twin: {file} is not a twin. {how}")
        if header.format_version > FORMAT_VERSION:
            raise InputError(
                f"{file} has twin format {header.format_version}, newer than {FORMAT_VERSION}. Upgrade tracekit."
            )
        return msgspec.json.decode(text, type=Twin)
    except OSError as error:
        raise InputError(f"--twin: cannot read {file}: {error.strerror}. {how}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"--twin: {file} is not a twin: {error}. {how}") from None


def is_twin(path: Path) -> bool:
    try:
        return bool(read_twin(path))
    except InputError:
        return False
