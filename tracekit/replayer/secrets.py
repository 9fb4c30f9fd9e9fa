"""Keeps keys out of all that is stored or printed, even when a server echoes them."""

from collections.abc import Sequence
from typing import Any

HIDDEN = "[hidden]"


def without(secrets: Sequence[str], value: Any) -> Any:
    """Text or bytes with each secret hidden. Other values pass."""
    for secret in secrets:
        if isinstance(value, str):
            value = value.replace(secret, HIDDEN)
        elif isinstance(value, bytes):
            value = value.replace(secret.encode(), HIDDEN.encode())
    return value
