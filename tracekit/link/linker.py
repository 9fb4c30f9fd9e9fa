"""Finds the conversations in a stream of calls, and makes a trace's rows of them.

For each call the linker reads the prompt (prompt.py), finds the turn that it continues (match.py) and the replies that
it quotes (quotes.py), and settles its parents (parents.py). The row stores only the messages that its parent lacked:

    call  prompt                 reply   parents  base  keep  added
    0     system, q1             a1      -        -     -     system, q1
    1     system, q1, a1, q2     a2      0        0     2     a1 (the reply to 0), q2
    2     system, a2, q3         a3      1        1     1     a2 (the reply to 1), q3     The app trimmed its history.

A row can say something new of earlier ones: `retries` names the attempt that it replaces, and `adopts` the requests
that turn out to have been its sub-agents. assemble.py applies both.
"""

import math
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from functools import reduce
from typing import Any

from tracekit.common.jsonio import loads
from tracekit.common.limits import MAX_TOKENS
from tracekit.common.scratch import Scratch
from tracekit.content.messages import CountTokens, shown, tokens_by_length
from tracekit.content.pieces import common_length
from tracekit.link import parents as placing
from tracekit.link.call import Call
from tracekit.link.fingerprint import NO_REPLY, Fingerprint, fingerprint_of
from tracekit.link.index import LinkedRequest, PastPrompt, RequestIndex, key
from tracekit.link.journal import Journal, JournalWriter, temporary_journal
from tracekit.link.match import Match, PromptTurns, TurnFinder, keys_for_next_turn, reply_key
from tracekit.link.prompt import PromptReader, Texts, WholePrompt
from tracekit.link.quotes import QuoteFinder
from tracekit.link.retrieval import Retrievals, batch_tokens
from tracekit.link.split import SplitCall, split_call
from tracekit.link.spool import CallSpool
from tracekit.link.words import NewWords, passage_of, reply_words
from tracekit.wire.apis import APIS

__all__ = ["Call", "Linker", "link_on_disk"]

_ANSWERED = ("ok", "cancelled", None)
# Chat apps have a title written beside a conversation's first turn, and nothing waits for that.
_ASKS_FOR_TITLE = re.compile(r"(?is).{0,200}\b(title generat|(generate|write|create)\b[^.\n]{0,40}\btitle\b)")


def link_on_disk(calls: Iterable[Call], count_tokens: CountTokens, credentials: set[str]) -> Journal:
    """A temporary journal of calls in any order, on their own clock. Ids are their places in order of start.

    Give the calls one by one, and none stays in memory.

    A call whose body has only a model gives a row of lengths alone. The names of the fields that held credentials,
    which are left out, are added to `credentials`.
    """
    with ExitStack() as on_error:
        file = on_error.enter_context(temporary_journal())
        _link_into(JournalWriter(file), calls, count_tokens, credentials)
        journal = Journal(file, "the log")
        on_error.pop_all()
    return journal


def _link_into(journal: JournalWriter, calls: Iterable[Call], count: CountTokens, credentials: set[str]) -> None:
    with closing(Scratch()) as scratch, closing(CallSpool()) as spool:
        linker = Linker(scratch, count, credentials=credentials)
        for call in calls:
            spool.add(*split_call(call, count, linker.credentials))
        for number, (split, texts) in enumerate(spool.in_order_of_start()):
            journal.append(linker.add_split(split, texts, number))


class Linker:
    """Takes calls in order of start or of end.

    A row's base is one that `can_be_base` allows. Without `keep_text`, no text or name goes to `scratch`, sessions'
    names are hashed, and a message that the server keeps has `pieces` in place of its `json`.
    """

    def __init__(
        self,
        scratch: Scratch,
        count_tokens: CountTokens = tokens_by_length,
        can_be_base: Callable[[int], bool] = lambda _: True,
        *,
        keep_text: bool = True,
        credentials: set[str] | None = None,
    ) -> None:
        self.credentials = set[str]() if credentials is None else credentials  # the fields left out, by name
        self._count, self._can_be_base, self._keep_text = count_tokens, can_be_base, keep_text
        self._scratch, self._index = scratch, RequestIndex(scratch)
        self._reader = PromptReader(self._index, scratch, count_tokens, self.credentials, keep_text=keep_text)
        self._quotes = QuoteFinder(self._index)
        self._retrievals = Retrievals()

    def forget(self, number: int) -> None:
        """No later row will build on this one."""
        self._index.forget(number)

    def add(self, call: Call, number: int) -> dict[str, Any]:
        """The call's row. `number` is its id, and rises with the time of arrival."""
        self._scratch.make_room()
        split, texts = split_call(call, self._count, self.credentials)
        return self.add_split(split, texts.__getitem__, number)

    def add_split(self, call: SplitCall, texts: Texts, number: int) -> dict[str, Any]:
        self._settle_names(call)
        if not APIS[call.api].generates:
            return self._add_batch(call, texts, number)
        reply_items = loads(call.reply) if call.reply else []
        item_parts = [shown(APIS[call.api].read(item, "assistant")) for item in reply_items]
        reply_parts = [part for parts in item_parts for part in parts]
        item_prints = (fingerprint_of("assistant", parts, self._count) for parts in item_parts)
        request = _request(call, number, reduce(Fingerprint.then, item_prints, NO_REPLY))

        prompt = self._reader.read(call, texts, request)
        history = PromptTurns([message.fingerprint for message in prompt.messages])
        attempt = self._failed_attempt(request, history) if call.retry else None
        match = self._match(request, prompt, history, attempt)
        previous_prompt = self._index.prompt_of(match.previous) if match else PastPrompt()
        new_words = self._new_words(request, prompt, history, previous_prompt, is_first=match is None)
        parents, adoptions = self._place(request, call, history, match, new_words, attempt)

        base, keep = self._base(request, prompt, parents)
        tools = self._reader.tools(call, texts)
        estimate = prompt.estimated_tokens + call.unsplit_tokens + (self._count(tools) if tools else 0)
        is_mostly_base = base and 2 * keep > len(self._index.prompt_of(base).messages)
        counts = _counts(call, estimate + (base.correction if base and is_mostly_base else 0), request)
        request.correction = counts["input_tokens"] - estimate
        if request.status in _ANSWERED:
            said = reply_words(reply_parts)
            self._retrievals.remember_reply(request, said)
            self._quotes.remember(request, said, new_words)
            request.answer = passage_of(said.text) if request.lead and said.text else None
        replied_by = _replied_by(prompt, history, match, previous_prompt)
        self._remember(request, call, prompt, history, replied_by, reply_items, parents)

        if base and not self._can_be_base(base.id):
            base, keep = None, 0
        row = _row(request, call) | counts
        row |= {"retries": attempt.id if attempt else None, "adopts": adoptions}
        if call.options is not None:
            row |= {"base": base.id if base else None, "keep": keep if base else None}
            row |= {"added": _added(prompt, history, replied_by, keep), "tools": tools, "options": call.options}
            row |= {"reply": call.reply, "headers": call.headers}
        return row

    def _add_batch(self, call: SplitCall, texts: Texts, number: int) -> dict[str, Any]:
        """An embeddings or rerank call continues nothing, so its row holds all its texts."""
        request, index = _request(call, number, NO_REPLY), self._index
        prompt = self._reader.read(call, texts, request)
        failed_key = key("failed", *prompt.hashes)
        attempt = next(iter(index.before(request, failed_key)), None) if call.retry else None
        queries = prompt.messages[:1] if prompt.api.has_query else prompt.messages
        named = placing.last_by_name(index, request, call)
        if attempt:
            named = placing.place_retry(index, request, attempt)
            self._retrievals.forget(attempt)
        parents = self._retrievals.place(request, map(prompt.text_of, queries), len(queries), named)
        request.parents = {parent.id: parent.end_ns for parent in parents}
        request.session = placing.session_of(index, request, call, parents)
        index.add(request, PastPrompt(), [] if request.status in ("ok", None) else [failed_key])
        if request.status in _ANSWERED:
            placing.file_by_names(index, request, call)
        row = _row(request, call) | _counts(call, batch_tokens(prompt), request)
        row |= {"output_tokens": 0, "retries": attempt.id if attempt else None, "adopts": []}
        if call.options is None:
            return row
        added = [{"role": "user", "json": prompt.content(each), "reply_to": None} for each in prompt.messages]
        return row | {"added": added, "options": call.options}

    def _settle_names(self, call: SplitCall) -> None:
        """Some agents give each sub-agent a session of its own, and name only its parent's, which may be one too."""
        if call.parent_agent and call.parent_agent == call.session:
            if lead := next(iter(self._index.under(key("sub-session", call.session))), None):
                call.session, call.session_name = lead.named_session, lead.session
                return
            call.parent_agent = 0
        if call.session and not self._keep_text:
            call.session_name = str(call.session)

    def _match(
        self, request: LinkedRequest, prompt: WholePrompt, history: PromptTurns, attempt: LinkedRequest | None
    ) -> Match | None:
        if prompt.previous:
            return Match(prompt.previous, None)
        match = TurnFinder(self._index, request, history).find()
        if match and attempt and (same := self._index.get(attempt.continues)):
            return Match(same, match.reply_turn)
        return match

    def _failed_attempt(self, request: LinkedRequest, history: PromptTurns) -> LinkedRequest | None:
        """The request that an SDK's retry repeats."""
        failed = [
            other
            for other in self._index.before(request, key("failed", *history.digests))
            if other.named_session == request.named_session and other.api == request.api
        ]
        return min(failed, key=lambda other: (other.caller != request.caller, -other.id), default=None)

    def _new_words(
        self, request: LinkedRequest, prompt: WholePrompt, history: PromptTurns, previous: PastPrompt, *, is_first: bool
    ) -> NewWords:
        """Those that may quote other requests. Replies count only where all of them are known, as in a join."""
        replies = (history.turns[turn] for turn in history.replies)
        with_replies = is_first and all(self._index.before(request, reply_key(reply)) for reply in replies)
        had = set(previous.turns)
        new_turns = [turn for turn, digest in enumerate(history.digests) if digest not in had]
        return NewWords(
            [
                prompt.text_of(prompt.messages[place])
                for turn in new_turns
                if with_replies or history.turns[turn].role != "assistant"
                for place in history.messages_of(turn)
            ]
        )

    def _place(
        self,
        request: LinkedRequest,
        call: SplitCall,
        history: PromptTurns,
        match: Match | None,
        new_words: NewWords,
        attempt: LinkedRequest | None,
    ) -> tuple[list[LinkedRequest], list[placing.Adoption]]:
        """Sets the request's session and parents. Returns those, and the earlier requests that it has news of."""
        index = self._index
        adoptions = placing.early_sub_agents(index, request)
        if attempt:
            return placing.place_retry(index, request, attempt), adoptions
        if match:
            quoted = self._quotes.sources(request, new_words, None)
            parents, by_answer = placing.place_next_turn(index, request, match.previous, quoted, new_words)
            adoptions += by_answer
        else:
            user_turns = {turn.digest for turn in history.turns if turn.role == "user"}
            parents = placing.place_first_turn(
                index, request, call, self._quotes.sources(request, new_words, user_turns)
            )
        retrieved, followed = self._retrievals.used_by(request, match.previous if match else None, new_words)
        parents, adoptions = list({parent.id: parent for parent in parents + retrieved}.values()), adoptions + followed
        request.parents = {parent.id: parent.end_ns for parent in parents if parent.id < request.id}
        request.session = placing.session_of(index, request, call, parents)
        return parents, adoptions

    def _base(
        self, request: LinkedRequest, prompt: WholePrompt, parents: list[LinkedRequest]
    ) -> tuple[LinkedRequest | None, int]:
        """The request whose first messages the row need not store again, and how many those are."""
        base = parents[0] if parents else None
        # Only a request that succeeded can be a base, since any other may yet be retried.
        if not base or base.status not in ("ok", None) or (base.session, base.api) != (request.session, request.api):
            return None, 0
        keep = common_length(self._index.prompt_of(base).messages, prompt.hashes)
        return base if keep else None, keep

    def _remember(
        self,
        request: LinkedRequest,
        call: SplitCall,
        prompt: WholePrompt,
        history: PromptTurns,
        replied_by: list[int | None],
        reply_items: list[Any],
        parents: list[LinkedRequest],
    ) -> None:
        """Files the request under every key by which a later one may look for it."""
        keys, stored_items, reply_length = keys_for_next_turn(request, history), [], 0
        if request.status not in ("ok", None):
            keys.append(key("failed", *history.digests))
        if call.agent and request.conversation == request.id:
            keys.append(key("sub-session", call.agent))
        is_appended = call.stored_conversation and request.status == "ok"
        if call.stored_as or is_appended:
            stored_items = self._reader.remember_stored(prompt, reply_items)
            keys += [key("stored reply", call.stored_as)] if call.stored_as else []
            keys += [key("stored conversation", call.stored_conversation)] if is_appended else []
        if prompt.text:
            reply_length = len(reply_items[0].strip()) if reply_items and isinstance(reply_items[0], str) else 0
            self._reader.remember_string(prompt, request)
        past = PastPrompt(prompt.hashes, history.digests, replied_by, stored_items, prompt.pieces, reply_length)
        self._index.add(request, past, set(keys))
        if request.status in _ANSWERED:
            if call.tools or parents or not _asks_for_title(call, prompt):
                placing.file_by_names(self._index, request, call)
            if request.lead:
                placing.file_as_sub_agent(self._index, request, parents)


def _request(call: SplitCall, number: int, reply: Fingerprint) -> LinkedRequest:
    return LinkedRequest(
        number,
        call.api,
        call.start_ns,
        call.start_ns + (call.ttft_ns or 0),
        call.end_ns,
        call.status,
        named_session=call.session,
        agent=call.agent,
        caller=call.caller,
        reply=reply,
        has_reply=call.reply is not None,
        conversation=number,
        conversation_start_ns=call.start_ns,
    )


def _asks_for_title(call: SplitCall, prompt: WholePrompt) -> bool:
    return bool(call.session and prompt.messages and _ASKS_FOR_TITLE.match(prompt.text_of(prompt.messages[0])))


def _replied_by(
    prompt: WholePrompt, history: PromptTurns, match: Match | None, previous: PastPrompt
) -> list[int | None]:
    """For each turn, the request whose reply it is."""
    older = dict(zip(previous.turns, previous.replied_by, strict=True))
    older.pop(0, None)  # the digest of any turn that says nothing
    replied_by = list(map(older.get, history.digests))
    if match and match.reply_turn is not None:
        replied_by[match.reply_turn] = match.previous.id
    for place in prompt.previous_reply:
        replied_by[history.turn_of(place)] = match and match.previous.id
    return replied_by


def _added(prompt: WholePrompt, history: PromptTurns, replied_by: list[int | None], keep: int) -> list[dict[str, Any]]:
    added = []
    for place, message in enumerate(prompt.messages[keep:], keep):
        content = prompt.content(message)
        form = "json" if isinstance(content, str) else "pieces"
        added.append({"role": message.role, form: content, "reply_to": replied_by[history.turn_of(place)]})
    return added


def _counts(call: SplitCall, estimate: float, request: LinkedRequest) -> dict[str, Any]:
    """The server's counts, and estimates for those that it did not give."""
    prompt, output = call.input_tokens, call.output_tokens
    guesses_output = request.has_reply and (output is None or (output == 0 and request.reply.tokens > 0))
    return {
        "input_tokens": min(max(math.ceil(estimate), 1), MAX_TOKENS) if prompt is None else prompt,
        "output_tokens": min(math.ceil(request.reply.tokens), MAX_TOKENS) if guesses_output else output,
        "cached_tokens": call.cached_tokens,
        "tokens_source": "estimate" if guesses_output or prompt is None else call.tokens_source,
    }


def _row(request: LinkedRequest, call: SplitCall) -> dict[str, Any]:
    """All but its counts, with no text."""
    ends = [end for end in request.parents.values() if end is not None]
    knows_all_ends = 0 < len(ends) == len(request.parents)
    return {
        "id": request.id,
        "arrival_ns": request.start_ns,
        "session": request.session,
        "group": call.group,
        "parents": list(request.parents),
        "think_ns": max(request.start_ns - max(ends), 0) if knows_all_ends else None,
        "api": call.api,
        "model": call.model,
        "status": call.status,
        "ttft_ns": call.ttft_ns,
        "duration_ns": None if request.end_ns is None else max(request.end_ns - request.start_ns, 0),
        **dict.fromkeys(("base", "keep", "added", "tools", "options", "reply", "headers")),
    }
