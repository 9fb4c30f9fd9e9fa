"""Finds the conversations in a stream of calls, and makes a trace's rows of them.

A row can say something new of earlier ones: `retries` names the attempt that it replaces, and `adopts` the
requests that turn out to have been its sub-agents. `assemble` applies both.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import reduce
from typing import Any

import polars as pl

from tracekit.common.jsonio import dumps, storable
from tracekit.common.limits import MAX_TOKENS
from tracekit.common.scratch import Scratch
from tracekit.content.messages import NO_REPLY, CountTokens, Fingerprint, tokens_by_length
from tracekit.link.assemble import assemble, frame_of
from tracekit.link.call import Call
from tracekit.link.index import RequestIndex, Seen, Sent, key
from tracekit.link.match import History, Match, continued, quoted, quotes_in
from tracekit.link.prompt_reader import PromptReader, expanded, words_in
from tracekit.wire.apis import APIS
from tracekit.wire.apis.completions import PromptApi
from tracekit.wire.reply import string

__all__ = ["Call", "Linker", "link_calls"]

_ANSWERED = ("ok", "cancelled", None)


def link_calls(calls: Iterable[Call], count_tokens: CountTokens = tokens_by_length) -> pl.DataFrame:
    """A trace from calls in any order. Ids are their places in order of start, and time begins at the first."""

    def rows() -> Iterator[dict[str, Any]]:
        with closing(Scratch()) as scratch:
            linker = Linker(scratch, count_tokens)
            for number, call in enumerate(sorted(calls, key=lambda call: call.start_ns)):
                yield linker.add(call, number)
                scratch.settle()

    return assemble(frame_of(rows()))


class Linker:
    """Takes calls in order of start or of end. A row's base is one that `can_be_base` allows."""

    def __init__(
        self,
        scratch: Scratch,
        count_tokens: CountTokens = tokens_by_length,
        can_be_base: Callable[[int], bool] = lambda _: True,
    ) -> None:
        self._index, self._can_be_base = RequestIndex(scratch), can_be_base
        self._reader = PromptReader(self._index, scratch, count_tokens)

    def forget(self, number: int) -> None:
        """No later row will build on this one."""
        self._index.forget(number)

    def add(self, call: Call, number: int) -> dict[str, Any]:
        """The call's row. `number` is its id, and rises with the time of arrival."""
        api, reader = APIS[call.api], self._reader
        messages, tools, options = api.split(call.body)
        tools = None if tools is None else dumps(tools).decode()
        text = messages[0] if messages and isinstance(api, PromptApi) else None
        items = [
            reader.piece("assistant", item.strip()) if isinstance(item, str) else reader.sent("assistant", item)
            for item in call.reply
        ]
        reply = reduce(Fingerprint.then, (item.fingerprint for item in items), NO_REPLY)
        times = call.start_ns, call.end_ns
        seen = Seen([], number, api.name, *times, call.status, call.session, call.caller, reply)

        prompt = reader.cut(seen, text) if text else [reader.sent(api.role(sent), sent) for sent in messages]
        previous = self._previous(seen, string(options.get("previous_response_id")))
        seen.messages = prompt = expanded(previous, prompt) if previous else prompt
        history = History(prompt)
        match = Match(previous, None) if previous else continued(self._index, seen, history)
        attempt = self._attempt(seen, history) if call.retry else None
        if attempt and match and (same := self._index.get(attempt.continues)):
            match = Match(same, match.echo)
        words = words_in(self._new_messages(seen, history, match))
        related, adopts = self._place(seen, call, match, words, attempt)

        base, keep = _base(seen, related)
        prompt = _with_echoes(history, prompt, match, keep)
        estimate = reader.estimate(api, prompt, tools, options)
        counts = _counts(call, estimate + (base.correction if base and 2 * keep > len(base.messages) else 0), reply)
        seen.correction = counts["input_tokens"] - estimate
        seen.quotes = quotes_in(call.reply, words)
        keys = _keys(seen, call, history)
        if text and items:
            seen.items = (items[0]._replace(json=None),)
            reader.file(seen, text)
        elif api.name == "responses" and call.response_id and options.get("store") is not False:
            seen.items = tuple(
                item._replace(role=api.role(sent), reply_to=number)
                for item, sent in zip(items, call.reply, strict=True)
            )
            keys.add(key("id", call.response_id))
        _share(seen, prompt, base, keep)
        self._index.add(seen, keys)
        if base and not self._can_be_base(base.id):
            base, keep, prompt = None, 0, _with_echoes(history, prompt, match, 0)

        ends = [end for end in seen.parents.values() if end is not None]
        return {
            "id": number,
            "arrival_ns": seen.start_ns,
            "session": storable(seen.session),
            "group": call.group and storable(call.group),
            "parents": list(seen.parents),
            "think_ns": max(seen.start_ns - max(ends), 0) if 0 < len(ends) == len(seen.parents) else None,
            "api": api.name,
            "model": storable(string(options.get("model"))) or None,
            **counts,
            "status": call.status,
            "ttft_ns": call.ttft_ns,
            "duration_ns": None if seen.end_ns is None else max(seen.end_ns - seen.start_ns, 0),
            "base": base.id if base else None,
            "keep": keep if base else None,
            "added": [
                {"role": storable(sent.role), "json": (sent.json or b"").decode(), "reply_to": sent.reply_to}
                for sent in prompt[keep:]
            ],
            "tools": tools,
            "options": dumps(options).decode(),
            "reply": dumps(list(call.reply)).decode() if items else None,
            "headers": dumps(call.headers).decode() if call.headers else None,
            "retries": attempt.id if attempt else None,
            "adopts": adopts,
        }

    def _previous(self, seen: Seen, response_id: str) -> Seen | None:
        return next(iter(self._index.before(seen, key("id", response_id))), None) if response_id else None

    def _new_messages(self, seen: Seen, history: History, match: Match | None) -> list[Sent]:
        """Those that may quote other requests. Replies count only where all of them are known, as in a join."""
        had = {sent.fingerprint.digest for sent in match.parent.messages} if match else set()
        replies = (key("reply", history.turns[at].fingerprint.digest) for at in history.replies)
        all_known = not match and all(self._index.before(seen, reply) for reply in replies)
        return [
            sent
            for sent in seen.messages
            if sent.fingerprint.digest not in had and (all_known or sent.fingerprint.role != "assistant")
        ]

    def _attempt(self, seen: Seen, history: History) -> Seen | None:
        """The failed request that an SDK's retry repeats."""
        failed = [
            other
            for other in self._index.before(seen, key("failed", history.chain[-1]))
            if other.hint == seen.hint and other.api == seen.api
        ]
        return min(failed, key=lambda other: (other.caller != seen.caller, -other.id), default=None)

    def _place(
        self, seen: Seen, call: Call, match: Match | None, words: list[str], attempt: Seen | None
    ) -> tuple[list[Seen], list[dict[str, int]]]:
        """Settles the request's session and parents. Returns those whose messages it may share, and its adoptions."""
        index, parent = self._index, match.parent if match else None
        if attempt:
            index.forget(attempt.id)
            seen.session, seen.parents, seen.continues = attempt.session, attempt.parents, attempt.continues
            seen.opener, seen.lead = attempt.opener and (seen.id, seen.start_ns), attempt.lead
            return [other for other in map(index.get, seen.parents) if other], []
        sources = [other for other in quoted(index, seen, words, arguments=not parent) if other is not parent]
        adopts = []
        if parent:
            seen.continues, seen.opener, seen.lead = parent.id, parent.opener, parent.lead
            sources = [other for other in sources if other.id not in parent.parents]
            for agent in sources if parent.reply.call_ids else ():
                if agent.opener and agent.opener[1] >= parent.done_ns and agent.opener[0] > parent.id:
                    think_ns = agent.opener[1] - parent.done_ns
                    adopts.append({"id": agent.opener[0], "parent": parent.id, "think_ns": think_ns})
            finished = index.all_under(key("finished", parent.id)) if parent.reply.call_ids else []
            sources = [parent, *sources, *(agent for agent in finished if agent.done_ns <= seen.start_ns)]
            index.mark_continued(parent)
        else:
            sources = sources or self._last_named(seen, call)
            seen.opener = None if sources else (seen.id, seen.start_ns)
            if sources and sources[0].reply.call_ids and (sources[0].lead is None or not call.session):
                seen.lead = sources[0].id
            elif sources:
                seen.lead = sources[0].lead
        if seen.lead is not None and seen.status in _ANSWERED:  # a join waits for each sub-agent's last answer
            index.unfile(sources[0], key("finished", seen.lead))
            if not seen.reply.call_ids:
                index.file(seen, key("finished", seen.lead))
        seen.parents = {other.id: other.end_ns for other in sources if other.id < seen.id}
        kin = sources or (index.before(seen, key("trace", call.trace)) if call.trace else [])
        seen.session = call.session or (kin[0].session if kin else f"session-{seen.id}")
        return sources, adopts

    def _last_named(self, seen: Seen, call: Call) -> list[Seen]:
        """Where content shows no parent: the request that ended last in the same agent, session or trace."""
        names = [key("agent", call.session, agent) for agent in (call.agent, None)] if call.session else []
        for name in names or ([key("trace", call.trace)] if call.trace else []):
            if ended := [other for other in self._index.before(seen, name) if other.done_ns <= seen.start_ns]:
                return [max(ended, key=lambda other: (other.done_ns, other.id))]
        return []


def _share(seen: Seen, prompt: list[Sent], base: Seen | None, keep: int) -> None:
    """Gives the request the messages to remember. Text is kept only where `previous_response_id` may ask for it."""
    needs_text, seen.messages = seen.api == "responses" and bool(seen.items), []
    if base and (base.items or not needs_text):
        seen.base, seen.keep, seen.messages = base.id, keep, base.messages[:keep]
    seen.messages += (sent if needs_text else sent._replace(json=None) for sent in prompt[seen.keep :])


def _base(seen: Seen, related: list[Seen]) -> tuple[Seen | None, int]:
    """Only a request that succeeded can be a base, since any other may yet be retried."""
    base = related[0] if related else None
    if not base or base.status not in ("ok", None) or (base.session, base.api) != (seen.session, seen.api):
        return None, 0
    differing = (
        at for at, pair in enumerate(zip(base.messages, seen.messages, strict=False)) if pair[0].exact != pair[1].exact
    )
    keep = next(differing, min(len(base.messages), len(seen.messages)))
    return base if keep else None, keep


def _with_echoes(history: History, prompt: list[Sent], match: Match | None, keep: int) -> list[Sent]:
    """The prompt with `reply_to` on the parent's reply, and on older replies that are stored again."""
    turns = [history.turns[at] for at in history.replies if history.turns[at].stop > keep]
    if not match or not turns:
        return prompt
    older, marked = match.parent.messages, list(prompt)
    echoed = (
        {}
        if turns == [match.echo]
        else {t.fingerprint.digest: older[t.stop - 1].reply_to for t in History(older).turns}
    )
    for turn in turns:
        if (request := match.parent.id if turn == match.echo else echoed.get(turn.fingerprint.digest)) is not None:
            for at in range(turn.start, turn.stop):
                marked[at] = prompt[at] if prompt[at].reply_to is not None else prompt[at]._replace(reply_to=request)
    return marked


def _counts(call: Call, estimate: float, reply: Fingerprint) -> dict[str, Any]:
    """One impossible count from a server must not make the whole trace invalid."""
    given = call.input_tokens, call.output_tokens, call.cached_tokens
    prompt, output, cached = (count if count is not None and 0 <= count <= MAX_TOKENS else None for count in given)
    guesses_output = output is None and bool(call.reply)
    return {
        "input_tokens": min(max(math.ceil(estimate), 1), MAX_TOKENS) if prompt is None else prompt,
        "output_tokens": min(math.ceil(reply.tokens), MAX_TOKENS) if guesses_output else output,
        "cached_tokens": None if prompt is None else cached,  # over an estimate, it would give a wrong hit ratio
        "tokens_source": "estimate" if guesses_output or prompt is None else call.tokens_source,
    }


def _keys(seen: Seen, call: Call, history: History) -> set[int]:
    at, keys = history.asked, [history.prompt_key(history.asked)]
    if seen.status not in ("ok", None):
        keys.append(key("failed", history.chain[-1]))
    if seen.status in _ANSWERED:
        if call.reply:
            reply = history.turns[at].fingerprint.then(seen.reply) if at < len(history.turns) else seen.reply
            keys += history.loose_keys(at, reply) + ([] if seen.is_trimmed else history.exact_keys(at, reply, seen))
        keys += [quote.opening for quote in seen.quotes]
        keys += [key("agent", call.session, call.agent)] if call.session else []
        keys += [key("trace", call.trace)] if call.trace else []
    return set(keys)
