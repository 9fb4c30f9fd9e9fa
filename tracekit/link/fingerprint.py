"""Enough of a message to know it again within one process, however an app rewrapped it, and none of its text."""

import msgspec

from tracekit.content.messages import CountTokens, Part, estimated_tokens, visible_text

_HASH_BITS = (1 << 63) - 1
_UNIQUE_ID_CHARS = 12  # servers that count their tool calls, as call_0, give the same ids to everyone
_ASCII_SPACES = bytes(code for code in range(128) if chr(code).isspace())


class Fingerprint(msgspec.Struct, frozen=True, gc=False, array_like=True):
    role: str
    digest: int = 0  # of its text without whitespace, its calls and its media; 0 if it says nothing
    chars: int = 0  # how much of that there is
    tokens: float = 0.0  # an estimate
    tool_calls: int = 0
    call_ids: int = 0  # a hash of them all; 0 if there are none
    unique_call_id: int = 0  # a hash of the first that is long enough to be unique

    def then(self, later: "Fingerprint") -> "Fingerprint":
        """Two items of one reply as one, since APIs differ in whether text and calls share a message."""
        return Fingerprint(
            self.role,
            (self.digest + later.digest) & _HASH_BITS,
            self.chars + later.chars,
            self.tokens + later.tokens,
            self.tool_calls + later.tool_calls,
            (self.call_ids + later.call_ids) & _HASH_BITS,
            self.unique_call_id or later.unique_call_id,
        )


NO_REPLY = Fingerprint("assistant")


def fingerprint_of(role: str, parts: list[Part], count: CountTokens) -> Fingerprint:
    """Hashes are added up, so that it makes no difference how the parts are spread over messages."""
    text = visible_text(role, parts)
    squeezed = text.encode().translate(None, _ASCII_SPACES).decode() if text.isascii() else "".join(text.split())
    digest, chars = (hash((role, squeezed)) if squeezed else 0), len(squeezed)
    tool_calls = call_ids = unique_call_id = 0
    for part in parts:
        if part.kind != "text":
            digest += hash((role, part.text))
            chars += len(part.text)
        if part.kind == "call":
            tool_calls += 1
            call_ids += hash(part.call_id)
            if not unique_call_id and len(part.call_id) >= _UNIQUE_ID_CHARS:
                unique_call_id = hash(part.call_id)
    tokens = estimated_tokens(parts, count)
    return Fingerprint(role, digest & _HASH_BITS, chars, tokens, tool_calls, call_ids & _HASH_BITS, unique_call_id)
