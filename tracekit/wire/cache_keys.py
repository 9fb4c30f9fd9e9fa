"""The fields that say which part of a cache, or which replica, a request belongs to. Every API has them at the top."""

import hashlib
from collections.abc import Container
from functools import lru_cache

from tracekit.common.jsonio import Json
from tracekit.wire.values import string

_KEY_FIELDS = ("prompt_cache_key", "session_id")


def cache_keys(options: Json) -> list[str]:
    return [key for name in _KEY_FIELDS if (key := string(options.get(name)))]


def make_keys_own(options: Json, copy: str, but: Container[str] = ()) -> None:
    """Gives a copy of a session keys that neither the session nor another copy has, `but` for those."""
    for name in _KEY_FIELDS:
        if (key := string(options.get(name))) and key not in but:
            options[name] = _digest(f"{copy} {key}")


def set_cache_salt(options: Json, salt: str) -> None:
    """Requests that were recorded under different salts stay apart."""
    options["cache_salt"] = _digest(f"{salt} {string(options.get('cache_salt'))}")


@lru_cache(maxsize=256)
def _digest(text: str) -> str:
    """Short and plain, since servers limit these fields' length and characters."""
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()
