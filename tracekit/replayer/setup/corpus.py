"""Real text for generated prompts, cut into the pieces that a block's length is counted in."""

import re
from pathlib import Path
from typing import Any

from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath

_MAX_CHARS = 4 << 20
_MIN_PIECES = 100


def read_corpus(path: StrPath, tokenizer: StrPath | None) -> list[str]:
    """The words of the file's first 4 million characters or, with a tokenizer, its tokens."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = " " + file.read(_MAX_CHARS).strip()
    except (OSError, UnicodeError) as error:
        raise InputError(f"--corpus: {path} cannot be read as UTF-8 text ({error}).") from None
    pieces = re.findall(r"\s*\S{1,12}", text) if tokenizer is None else _tokens(text, tokenizer)
    if len(pieces) < _MIN_PIECES:
        raise InputError(f"--corpus: {path} has fewer than {_MIN_PIECES} words. Give a longer text.")
    return pieces


def load_tokenizer(name: StrPath) -> Any:
    """A compiled tokenizer, from a tokenizer.json or a name on the Hugging Face Hub."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise InputError("--tokenizer needs the package tokenizers. Install tracekit's extra of that name.") from None
    try:
        loaded = Tokenizer.from_file(str(name)) if Path(name).is_file() else Tokenizer.from_pretrained(str(name))
        loaded.truncation = loaded.padding = None
        return loaded.compile()
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"--tokenizer: {name} cannot be loaded ({str(error).splitlines()[0]}).") from None


def _tokens(text: str, name: StrPath) -> list[str]:
    tokenizer = load_tokenizer(name)
    ids, decoder = tokenizer.encode(text, add_special_tokens=False).ids, tokenizer.decode_stream()
    return [decoder.step(token) or "" for token in ids]  # a token that is part of a character has no text
