"""Finds, from content alone, the request that a prompt continues and the replies that it quotes."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

from tracekit.common.jsonio import loads
from tracekit.common.units import SECOND
from tracekit.content.messages import Fingerprint, parts_of, strings_in, visible_text, words_of
from tracekit.link.index import Quote, RequestIndex, Seen, Sent, key

# Strangers say short things alike. These are the least that count as evidence on their own.
_TELLING_CHARS = 48
_TELLING_QUESTION_CHARS = 20
_TELLING_ID_CHARS = 12
_QUOTED_REPLY_WORDS = 10
_QUOTED_ARGUMENT_WORDS = 5

_ECHOES_TRIED = 3  # an app may add assistant messages of its own after the last real reply
_TWIN_PATIENCE_NS = 120 * SECOND
_QUOTE_PATIENCE_NS = 600 * SECOND
_FRESH_NS = 3600 * SECOND  # weak evidence for a conversation that has been silent for longer is likelier to be chance
_MOST_QUOTES = 32


class Turn(NamedTuple):
    """A message, or a run of the assistant's, and where it stands in the prompt."""

    fingerprint: Fingerprint
    start: int
    stop: int


class Match(NamedTuple):
    parent: Seen
    echo: Turn | None  # None if the reply did not come back as it was


class History:
    def __init__(self, messages: Sequence[Sent]) -> None:
        self.turns: list[Turn] = []
        for at, sent in enumerate(messages):
            if sent.fingerprint.role == "assistant" and at and self.turns[-1].fingerprint.role == "assistant":
                self.turns[-1] = Turn(self.turns[-1].fingerprint.then(sent.fingerprint), self.turns[-1].start, at + 1)
            else:
                self.turns.append(Turn(sent.fingerprint, at, at + 1))
        self.chain = list(accumulate((turn.fingerprint.digest for turn in self.turns), key, initial=0))
        self.replies = [at for at, turn in enumerate(self.turns) if turn.fingerprint.role == "assistant"]
        self.asked = len(self.turns) - (self.replies[-1:] == [len(self.turns) - 1])  # less a prefilled reply

    def chars(self, start: int, stop: int | None = None) -> int:
        return sum(turn.fingerprint.chars for turn in self.turns[start:stop] if turn.fingerprint.role != "system")

    def prompt_key(self, at: int) -> int:
        return key("prompt", self.chain[at])

    def exact_keys(self, at: int, reply: Fingerprint, seen: Seen) -> list[int]:
        """For a reply after the first `at` turns. The first key tells identical conversations apart if it can."""
        whole = key(self.chain[at], reply.digest)
        return [key(whole, reply.call_ids, seen.hint, seen.caller), key(whole, reply.call_ids), whole]

    def loose_keys(self, at: int, reply: Fingerprint) -> list[int]:
        """These survive changes to the rest of the history."""
        keys = [key("call", call) for call in reply.call_ids[:1] if len(call) >= _TELLING_ID_CHARS]
        if at and reply.digest:
            keys.append(key("pair", self.turns[at - 1].fingerprint.digest, reply.digest))
        if reply.chars >= _TELLING_CHARS:
            keys.append(key("reply", reply.digest))
        return keys


def continued(index: RequestIndex, seen: Seen, history: History) -> Match | None:
    last = max((at for at in history.replies[-2:] if at < history.asked), default=0)
    for at in reversed(history.replies[-_ECHOES_TRIED:]):
        echo = history.turns[at]
        if at < last and history.chars(0, at + 1) < 2 * _TELLING_CHARS:
            break
        if parent := _exact(index, seen, history, at) or _loose(index, seen, history, at):
            return Match(parent, echo)
        if seen.is_trimmed:  # several fit, and weaker evidence cannot choose between them
            break
        if parent := _prompt_only(index, seen, history, at):
            return Match(parent, None)
    return None


def _exact(index: RequestIndex, seen: Seen, history: History, at: int) -> Seen | None:
    """Of several identical conversations, each is continued once, in the order in which they were answered."""
    twins: dict[int, Seen] = {}
    keys = history.exact_keys(at, history.turns[at].fingerprint, seen)
    for name in keys:
        # Call ids and session names settle it. A caller does so only if that conversation is still waiting.
        twins = {twin.id: twin for twin in index.before(seen, name)}
        if twins and (name != keys[0] or seen.hint or any(twin.is_waiting for twin in twins.values())):
            break
    if len(twins) > 1 and (parent := _regenerated(index, seen, history, at, twins)):
        return parent

    def rank(twin: Seen) -> tuple[bool, bool, bool, int]:
        waited = seen.start_ns - twin.done_ns
        recent = waited < _TWIN_PATIENCE_NS
        return waited >= 0, twin.is_waiting, recent, waited if recent else -waited

    return max(twins.values(), key=rank, default=None)


def _regenerated(
    index: RequestIndex, seen: Seen, history: History, at: int, candidates: dict[int, Seen]
) -> Seen | None:
    """The candidate that was already asked just this, if that answer failed or was another."""
    telling = history.chars(at + 1) >= _TELLING_QUESTION_CHARS
    for sibling in index.before(seen, history.prompt_key(history.asked)):
        replaced = sibling.reply.digest != seen.reply.digest and sibling.done_ns <= seen.start_ns
        replaced &= sibling.is_waiting and _is_fresh(sibling, seen) and (telling or sibling.status != "ok")
        if replaced and sibling.continues in candidates:
            return candidates[sibling.continues]
    return None


def _loose(index: RequestIndex, seen: Seen, history: History, at: int) -> Seen | None:
    """For a history that was trimmed or edited. If two sessions fit equally well, neither is taken."""
    echo, earlier = history.turns[at].fingerprint, [turn.fingerprint for turn in history.turns[:at]]
    for name in history.loose_keys(at, echo):
        ranked = []
        for other in index.before(seen, name):
            had = {turn.fingerprint.digest for turn in History(other.messages).turns}
            foreign = [fingerprint.role for fingerprint in earlier if fingerprint.digest not in had]
            same_call = any(echo.call_ids) and echo.call_ids == other.reply.call_ids
            if strange := len(foreign) - foreign.count("system"):
                fits = same_call or echo.chars >= _TELLING_CHARS
                fits &= 2 * foreign.count("assistant") <= sum(
                    fingerprint.role == "assistant" for fingerprint in earlier
                )
            else:
                fits = same_call or history.chars(0, at) > 0 or echo.chars >= _TELLING_CHARS
            if fits:
                same = other.reply.digest == echo.digest, other.done_ns <= seen.start_ns, other.hint == seen.hint
                rank = (
                    -strange,
                    same_call,
                    *same,
                    -len(foreign),
                    _is_fresh(other, seen),
                    other.is_waiting,
                    other.caller == seen.caller,
                )
                ranked.append((rank, other))
        if ranked:
            seen.is_trimmed = True
            if parent := _regenerated(index, seen, history, at, {other.id: other for _, other in ranked}):
                return parent
            best = max(rank for rank, _ in ranked)
            tied = [other for rank, other in ranked if rank == best]
            return tied[0] if all(other.session == tied[0].session for other in tied) else None
    return None


def _prompt_only(index: RequestIndex, seen: Seen, history: History, at: int) -> Seen | None:
    """For a reply that was cut short or rewritten, or was not the first choice."""
    found = [other for other in index.before(seen, history.prompt_key(at)) if other.status in ("ok", "cancelled")]
    found = [other for other in found if other.is_waiting and other.done_ns <= seen.start_ns + SECOND]
    found = [other for other in found if _is_fresh(other, seen)] or found
    if not found or any(other.session != found[0].session for other in found):
        return None
    return found[0] if found[0].status == "cancelled" or history.chars(0, at) >= _TELLING_CHARS else None


def _is_fresh(earlier: Seen, seen: Seen) -> bool:
    return seen.start_ns - earlier.done_ns <= _FRESH_NS


def quotes_in(reply: Sequence[Any], asked: list[str]) -> tuple[Quote, ...]:
    """The reply's text and its calls' arguments. What only repeats the words `asked` proves nothing."""
    parts = list(parts_of(list(reply)))
    text = visible_text("assistant", parts)
    passages = [(passage, True) for part in parts for passage in strings_in(part.arguments)]
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            passages += [(passage, True) for passage in strings_in(loads(text))]
    quotes, prompt = [], " ".join(asked)
    for passage, is_argument in [(text, False), *passages[:_MOST_QUOTES]]:
        words = words_of(passage)
        least = _QUOTED_ARGUMENT_WORDS if is_argument else _QUOTED_REPLY_WORDS
        if len(words) >= least and (joined := " ".join(words)) not in prompt and len(joined) >= 5 * least:
            quotes.append(Quote(hash(tuple(words[:4])), len(words), hash(joined), is_argument))
    return tuple(quotes)


def quoted(index: RequestIndex, seen: Seen, words: list[str], *, arguments: bool) -> list[Seen]:
    """The waiting requests whose output stands among these words, where no other session said the same."""
    openings = map(hash, zip(words, words[1:], words[2:], words[3:], strict=False))
    if not (places := index.may_be_quoted(openings, seen.start_ns - _QUOTE_PATIENCE_NS)):
        return []
    own = {sent.fingerprint.digest for sent in seen.messages if sent.fingerprint.role == "user"}
    sources: dict[int, list[Seen]] = {}
    for at, opening in places:
        others = index.before(seen, opening)
        for other in others if others and others[0].is_waiting else ():
            if not 0 <= seen.start_ns - other.done_ns <= _QUOTE_PATIENCE_NS:
                continue
            for quote in other.quotes:
                if quote.opening != opening or quote.digest != hash(" ".join(words[at : at + quote.words])):
                    continue
                # A stranger who asks what that session's user asked is no sub-agent.
                if not quote.is_argument or (
                    arguments and not own <= {sent.fingerprint.digest for sent in other.messages}
                ):
                    sources.setdefault(quote.digest, []).append(other)
    sure = [found[0] for found in sources.values() if all(other.session == found[0].session for other in found)]
    implied = {parent for other in sure for parent in other.parents}
    return [other for other in dict.fromkeys(sure) if other.id not in implied and other.is_waiting]
