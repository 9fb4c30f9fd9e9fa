"""Finds, from content alone, the turn that a prompt continues.

A chat sends its whole history with each turn. So the turn before is the request whose prompt and reply stand at the
start of this prompt. Say that request 7 sent [system, q1] and was answered a1. Then, from surest to least sure:

    [system, q1, a1, q2]         exact        The prompt and the reply of 7 are both there.
    [system, summary, a1, q2]    trimmed      Only the reply is there, and nobody else said it or used its call id.
    [system, q1, a1 edited, q2]  prompt only  Only the prompt is there, and no other session sent it.

Each request is filed under keys for all three (`keys_for_next_turn`), and a new prompt looks them up in that order.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from tracekit.common.units import SECOND
from tracekit.link.fingerprint import Fingerprint
from tracekit.link.index import LinkedRequest, RequestIndex, key

# Unrelated people often send the same short text, such as "thanks". Only text this long is evidence on its own.
_DISTINCTIVE_CHARS = 48
_DISTINCTIVE_QUESTION_CHARS = 20  # beside an identical history, so less will do

_REPLIES_TRIED = 3  # an app may add assistant messages of its own after the last real reply
_USUAL_PAUSE_NS = 120 * SECOND  # of identical conversations, one that has been silent for longer has probably ended
_FRESH_NS = 3600 * SECOND  # weak evidence for a conversation that has been silent for longer is likelier to be chance
_CLOCK_SLACK_NS = SECOND  # a caller can go on a little before its cancelled request is seen to end


class Match(NamedTuple):
    previous: LinkedRequest
    reply_turn: int | None  # where its reply stands in the history; None if that did not come back as it was


class PromptTurns:
    """A prompt as turns. A turn is one message, or several of the assistant's in a row."""

    def __init__(self, messages: Sequence[Fingerprint]) -> None:
        self.turns: list[Fingerprint] = []
        self.starts: list[int] = []  # the first message of each turn, and at last the number of messages
        self.replies: list[int] = []  # the turns that are the assistant's
        follows_reply = False
        for place, message in enumerate(messages):
            is_reply = message.role == "assistant"
            if is_reply and follows_reply:
                self.turns[-1] = self.turns[-1].then(message)
                continue
            if is_reply:
                self.replies.append(len(self.turns))
            self.turns.append(message)
            self.starts.append(place)
            follows_reply = is_reply
        self.starts.append(len(messages))
        self.digests = [turn.digest for turn in self.turns]
        self.asked = len(self.turns) - follows_reply  # the turns, less a last one that begins the reply for the model

    def messages_of(self, turn: int) -> range:
        return range(self.starts[turn], self.starts[turn + 1])

    def turn_of(self, message: int) -> int:
        return bisect_right(self.starts, message) - 1

    def chars(self, start: int, stop: int | None = None) -> int:
        """Of those turns, without the system prompt, which everyone sends."""
        return sum([turn.chars for turn in self.turns[start:stop] if turn.role != "system"])

    def prompt_key(self, turns: int) -> int:
        return key("prompt", *self.digests[:turns])

    def exact_keys(self, turns: int, reply: Fingerprint, request: LinkedRequest) -> list[int]:
        """For a reply after the first `turns`. The earlier keys tell identical conversations apart, if anything can."""
        content = key(self.prompt_key(turns), reply.digest)
        return [
            key(content, reply.call_ids, request.named_session, request.agent, request.caller),
            key(content, reply.call_ids),
            content,
        ]

    def trimmed_keys(self, turns: int, reply: Fingerprint) -> list[int]:
        """These survive changes to the rest of the history."""
        keys = [key("call", reply.unique_call_id)] if reply.unique_call_id else []
        if turns and reply.digest:
            keys.append(key("question and reply", self.digests[turns - 1], reply.digest))
        if reply.chars >= _DISTINCTIVE_CHARS:
            keys.append(reply_key(reply))
        return keys

    def ending_keys(self, turns: int) -> list[int]:
        """For a log without replies, whose history may be trimmed: the last two of the first `turns`, or one."""
        starts = [start for start in (turns - 2, turns - 1) if start >= 0]
        distinctive = [start for start in starts if self.chars(start, turns) >= _DISTINCTIVE_QUESTION_CHARS]
        return [key("ending", *self.digests[start:turns]) for start in distinctive]


def reply_key(reply: Fingerprint) -> int:
    return key("reply", reply.digest)


def keys_for_next_turn(request: LinkedRequest, history: PromptTurns) -> list[int]:
    asked = history.asked
    keys = [history.prompt_key(asked)]
    if _lacks_its_reply(request):
        return keys + history.ending_keys(asked)
    if request.has_reply and request.status in ("ok", "cancelled", None):
        reply = history.turns[asked].then(request.reply) if asked < len(history.turns) else request.reply
        keys += history.trimmed_keys(asked, reply)
        if not request.is_trimmed:
            keys += history.exact_keys(asked, reply, request)
    return keys


def may_continue_unseen_reply(earlier: LinkedRequest, request: LinkedRequest, shared_chars: int) -> bool:
    """For prompts of one string, where nothing shows that a reply stands between the two."""
    is_in_time = earlier.done_ns <= request.start_ns and _is_fresh(earlier, request)
    return _lacks_its_reply(earlier) and earlier.is_waiting and is_in_time and shared_chars >= _DISTINCTIVE_CHARS


class TurnFinder:
    """The search for one request's previous turn. Its methods take the turn that is thought to be that one's reply."""

    def __init__(self, index: RequestIndex, request: LinkedRequest, history: PromptTurns) -> None:
        self._index, self._request, self._history = index, request, history

    def find(self) -> Match | None:
        """Also sets the request's `is_trimmed`."""
        history = self._history
        last_reply = max((turn for turn in history.replies[-2:] if turn < history.asked), default=0)
        for turn in reversed(history.replies[-_REPLIES_TRIED:]):
            if turn < last_reply and history.chars(0, turn + 1) < 2 * _DISTINCTIVE_CHARS:
                break  # a stranger could have begun like that
            if previous := self._exact(turn) or self._trimmed(turn):
                return Match(previous, turn)
            if self._request.is_trimmed:
                break  # several fit, and weaker evidence cannot choose between them
            if previous := self._by_prompt_in_log(turn):
                return Match(previous, turn)
            if previous := self._by_prompt(turn):
                return Match(previous, None)
        return None

    def _under(self, name: int) -> list[LinkedRequest]:
        return self._index.before(self._request, name)

    def _exact(self, turn: int) -> LinkedRequest | None:
        own_key, *wider_keys = self._history.exact_keys(turn, self._history.turns[turn], self._request)
        found = self._under(own_key)
        # A session's name settles it. A caller does so only if that conversation is still waiting.
        if not found or not (self._request.named_session or found[0].is_waiting):
            found = self._under(wider_keys[0]) or self._under(wider_keys[1])
        if len(found) > 1:
            return self._regenerated(turn, found) or self._next_in_line(found)
        return found[0] if found else None

    def _next_in_line(self, identical: list[LinkedRequest]) -> LinkedRequest:
        """Of identical conversations, each is continued once, in the order in which they were answered."""

        def rank(other: LinkedRequest) -> tuple[bool, bool, bool, int]:
            pause_ns = self._request.start_ns - other.done_ns
            is_usual = pause_ns < _USUAL_PAUSE_NS
            return pause_ns >= 0, other.is_waiting, is_usual, pause_ns if is_usual else -pause_ns

        return max(identical, key=rank)

    def _regenerated(self, turn: int, candidates: list[LinkedRequest]) -> LinkedRequest | None:
        """The candidate that was already asked just this, if that answer failed or was another."""
        request, by_id = self._request, {other.id: other for other in candidates}
        is_distinctive = self._history.chars(turn + 1) >= _DISTINCTIVE_QUESTION_CHARS
        for sibling in self._under(self._history.prompt_key(self._history.asked)):
            if sibling.continues not in by_id or not sibling.is_waiting or not _is_fresh(sibling, request):
                continue
            is_replaced = sibling.reply.digest != request.reply.digest and sibling.done_ns <= request.start_ns
            if is_replaced and (is_distinctive or sibling.status != "ok"):
                return by_id[sibling.continues]
        return None

    def _trimmed(self, turn: int) -> LinkedRequest | None:
        """For a history that was trimmed or edited. If two sessions fit equally well, neither is taken."""
        for name in self._history.trimmed_keys(turn, self._history.turns[turn]):
            fits = [(fit, other) for other in self._under(name) if (fit := self._fit(turn, other))]
            if fits:
                self._request.is_trimmed = True
                best = max(fit for fit, _ in fits)
                regenerated = self._regenerated(turn, [other for _, other in fits])
                return regenerated or _if_one_session([other for fit, other in fits if fit == best])
        return None

    def _fit(self, turn: int, other: LinkedRequest) -> tuple[int, ...] | None:
        """How well `other` fits as the source of that reply, higher being better. None if it cannot be."""
        request, reply = self._request, self._history.turns[turn]
        unknown = self._roles_unknown_to(other, turn)
        unknown_words = len(unknown) - unknown.count("system")  # a system prompt may hold the time of day
        same_calls = bool(reply.call_ids) and reply.call_ids == other.reply.call_ids
        is_distinctive = same_calls or reply.chars >= _DISTINCTIVE_CHARS
        if unknown_words:
            earlier_replies = self._history.replies.index(turn)
            if not is_distinctive or 2 * unknown.count("assistant") > earlier_replies:
                return None
        elif not is_distinctive and not self._history.chars(0, turn):
            return None
        return (
            -unknown_words,
            same_calls,
            other.reply.digest == reply.digest,
            other.done_ns <= request.start_ns,
            other.named_session == request.named_session,
            -len(unknown),
            _is_fresh(other, request),
            other.is_waiting,
            other.caller == request.caller,
        )

    def _roles_unknown_to(self, other: LinkedRequest, turns: int) -> list[str]:
        """The roles of those among the first turns that the other's prompt did not have."""
        had = set(self._index.prompt_of(other).turns)
        return [turn.role for turn in self._history.turns[:turns] if turn.digest not in had]

    def _by_prompt_in_log(self, turn: int) -> LinkedRequest | None:
        """For a log that has no replies, where the prompt is all the evidence that there can be."""
        history, request = self._history, self._request
        found = [other for other in self._under(history.prompt_key(turn)) if turn and _lacks_its_reply(other)]
        waiting = [other for other in found if other.is_waiting]
        if history.chars(0, turn) >= _DISTINCTIVE_CHARS:
            if previous := _if_one_session(waiting or found):  # the newest, so a regenerated answer; or a branch
                return previous
        elif previous := self._asked_before(turn, found):
            return previous
        if waiting:
            return self._next_in_line([other for other in waiting if other.caller == request.caller] or waiting)
        for name in () if found else history.ending_keys(turn):
            if fits := [other for other in self._under(name) if set(self._roles_unknown_to(other, turn)) <= {"system"}]:
                return _if_one_session([other for other in fits if other.is_waiting] or fits)
        return None

    def _asked_before(self, turn: int, candidates: list[LinkedRequest]) -> LinkedRequest | None:
        """Of conversations with a common opening, the one that has already gone on in just this unusual way."""
        if not candidates or self._history.chars(turn) < _DISTINCTIVE_CHARS:
            return None
        continued = {sibling.continues for sibling in self._under(self._history.prompt_key(self._history.asked))}
        return next((other for other in candidates if other.id in continued), None)

    def _by_prompt(self, turn: int) -> LinkedRequest | None:
        """For a reply that was cut short or rewritten, or was not the first choice."""
        latest_ns = self._request.start_ns + _CLOCK_SLACK_NS
        found = [
            other
            for other in self._under(self._history.prompt_key(turn))
            if other.status in ("ok", "cancelled") and other.is_waiting and other.done_ns <= latest_ns
        ]
        previous = _if_one_session([other for other in found if _is_fresh(other, self._request)] or found)
        if previous and (previous.status == "cancelled" or self._history.chars(0, turn) >= _DISTINCTIVE_CHARS):
            return previous
        return None


def _if_one_session(candidates: list[LinkedRequest]) -> LinkedRequest | None:
    return candidates[0] if len({other.session for other in candidates}) == 1 else None


def _lacks_its_reply(request: LinkedRequest) -> bool:
    return not request.has_reply and request.status in ("ok", None)


def _is_fresh(earlier: LinkedRequest, request: LinkedRequest) -> bool:
    return request.start_ns - earlier.done_ns <= _FRESH_NS
