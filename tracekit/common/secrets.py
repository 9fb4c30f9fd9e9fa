"""Keeps keys out of all that is stored or printed, even when a server echoes them."""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any
from urllib.parse import parse_qsl

from tracekit.common.jsonio import dumps, loads

HIDDEN = "[hidden]"
SECRET_NAME = re.compile("auth|key|token|secret|cookie|pass|sig|credential", re.IGNORECASE)  # of a header or a query
_TELLING_CHARS = 8
_JSON_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')


def query_pairs(query: str) -> list[tuple[str, str]]:
    """Names and values, both decoded and as they were sent, since a server may echo either."""
    return [*parse_qsl(query), *(pair.partition("=")[::2] for pair in query.split("&"))]


def without(secrets: Sequence[str], value: Any) -> Any:
    """Text or bytes with each secret hidden. Other values pass."""
    for secret in secrets:
        if isinstance(value, str):
            value = value.replace(secret, HIDDEN)
        elif isinstance(value, bytes):
            value = value.replace(secret.encode(), HIDDEN.encode())
    return value


def error_without(secrets: Sequence[str], message: str) -> str:
    """Messages are cut to length, perhaps in the middle of a secret, so the start of one is hidden too."""
    message = without(secrets, message)
    for secret in secrets:
        first, *rests = message.split(start := secret[:_TELLING_CHARS])
        message = HIDDEN.join([first, *(rest[len(commonprefix([rest, secret[len(start) :]])) :] for rest in rests)])
    return message


def json_without(secrets: Sequence[str], data: bytes) -> Any:
    """The JSON's value. Only strings are touched, since a key such as 1234 can also be a number in it."""
    return loads(_JSON_STRING.sub(lambda found: dumps(without(secrets, loads(found[0]))), data))
