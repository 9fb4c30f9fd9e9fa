"""Settles what a request waited for, and which session it belongs to.

    lead 1 ──► lead 2 ─────────► lead 3        Lead 1's tool calls hand out two tasks: a fan-out.
       ├─────► north 1 ► north 2 ─┤            Lead 3 has both answers in its prompt: a join.
       └─────► south 1 ───────────┘            Its parents are lead 2, north 2 and south 1.

A sub-agent's last answer is filed under its lead, and taken out by the turn that joins it.
"""

from typing import TypedDict

from tracekit.link.index import LinkedRequest, RequestIndex, key
from tracekit.link.split import SplitCall
from tracekit.link.words import NewWords


class Adoption(TypedDict):
    """An earlier request that turns out to have been a sub-agent's first."""

    id: int
    parent: int
    think_ns: int


def place_retry(index: RequestIndex, request: LinkedRequest, attempt: LinkedRequest) -> list[LinkedRequest]:
    """A retry takes the place of the attempt that failed. Returns its parents."""
    index.forget(attempt.id)
    request.session, request.parents = attempt.session, attempt.parents
    request.continues, request.lead, request.spawned_by = attempt.continues, attempt.lead, attempt.spawned_by
    if attempt.conversation != attempt.id:
        _join_conversation(request, attempt)
    return [parent for parent in map(index.get, request.parents) if parent]


def place_next_turn(
    index: RequestIndex, request: LinkedRequest, previous: LinkedRequest, quoted: list[LinkedRequest], new: NewWords
) -> tuple[list[LinkedRequest], list[Adoption]]:
    """Returns the request's parents, and the sub-agents that only their answers have given away."""
    request.continues = previous.id
    if request.agent and previous.named_session and request.agent != previous.agent:
        # A sub-agent that inherits its lead's history.
        request.lead, request.spawned_by = _lead_key(previous, request), previous.id
        return [previous], []
    _join_conversation(request, previous)
    request.lead = previous.lead
    index.mark_continued(previous)
    quoted = [other for other in quoted if other.id != previous.id and other.id not in previous.parents]
    adoptions = _adoptions(index, previous, quoted) if previous.reply.tool_calls else []
    return [previous, *quoted, *_joined(index, request, previous, new)], adoptions


def place_first_turn(
    index: RequestIndex, request: LinkedRequest, call: SplitCall, quoted: list[LinkedRequest]
) -> list[LinkedRequest]:
    """For a prompt that continues none. Returns its parents."""
    parents = quoted or last_by_name(index, request, call)
    source = parents[0] if parents else None
    is_same_agent = bool(source and request.named_session and request.agent == source.agent)
    if source and is_same_agent and (source.lead or not source.reply.tool_calls):
        _join_conversation(request, source)  # as after its history was replaced by a summary
        request.lead = source.lead
    elif source and source.reply.tool_calls:
        request.lead, request.spawned_by = _lead_key(source, request), source.id if quoted else None
    elif request.agent and request.named_session:
        request.lead = _named_lead_key(request, call.parent_agent)
    elif source:  # the next step of a sub-agent's own chain of prompts
        request.lead, request.spawned_by = source.lead, source.spawned_by
    if request.agent and request.conversation == request.id and not quoted:
        index.file(request, key("spawned", request.named_session, call.parent_agent))
    return parents


def file_by_names(index: RequestIndex, request: LinkedRequest, call: SplitCall) -> None:
    if request.named_session:
        index.file(request, key("agent", request.named_session, request.agent))
    if call.trace:
        index.file(request, key("trace", call.trace))


def file_as_sub_agent(index: RequestIndex, request: LinkedRequest, parents: list[LinkedRequest]) -> None:
    """A sub-agent has finished when it answers without a tool call, unless it goes on after that."""
    if parents:
        index.unfile(parents[0], request.lead)
    if not request.reply.tool_calls:
        index.file(request, request.lead)


def early_sub_agents(index: RequestIndex, request: LinkedRequest) -> list[Adoption]:
    """Named sub-agents that were started by this reply's calls, and were linked before the reply had ended."""
    if not (request.named_session and request.reply.tool_calls):
        return []
    spawned = index.under(key("spawned", request.named_session, request.agent))
    return [
        Adoption(id=other.id, parent=request.id, think_ns=0)
        for other in spawned
        if other.id > request.id and request.output_ns <= other.start_ns < request.done_ns
    ]


def session_of(index: RequestIndex, request: LinkedRequest, call: SplitCall, parents: list[LinkedRequest]) -> str:
    if call.session_name:
        return call.session_name
    related = parents or (index.before(request, key("trace", call.trace)) if call.trace else [])
    return related[0].session if related else f"session-{request.id}"


def _join_conversation(request: LinkedRequest, earlier: LinkedRequest) -> None:
    request.conversation, request.conversation_start_ns = earlier.conversation, earlier.conversation_start_ns
    request.spawned_by = earlier.spawned_by


def _lead_key(lead: LinkedRequest, sub_agent: LinkedRequest) -> int:
    if sub_agent.agent and lead.named_session:
        return _named_lead_key(lead, lead.agent)
    return key("finished", lead.conversation)


def _named_lead_key(request: LinkedRequest, lead_agent: int) -> int:
    return key("finished", request.named_session, lead_agent)


def _joined(index: RequestIndex, request: LinkedRequest, previous: LinkedRequest, new: NewWords) -> list[LinkedRequest]:
    """The finished sub-agents that this turn waited for.

    One that the previous turn started was a tool that the lead waited for. Any other ran in the background, and counts
    only once its answer is in the prompt.
    """
    names = [key("finished", request.conversation)]
    if request.named_session:
        names.append(_named_lead_key(request, request.agent))
    joined = []
    for name in names:
        for other in index.under(name):
            is_answered = _was_a_tool_of(previous, other) or (other.answer and new.hold(other.answer))
            if is_answered and other.done_ns <= request.start_ns:
                index.unfile(other, name)
                joined.append(other)
    return joined[::-1]


def _was_a_tool_of(lead: LinkedRequest, sub_agent: LinkedRequest) -> bool:
    if sub_agent.spawned_by is not None:
        return sub_agent.spawned_by == lead.id
    return bool(lead.reply.tool_calls) and sub_agent.conversation_start_ns >= lead.start_ns


def _adoptions(index: RequestIndex, lead: LinkedRequest, quoted: list[LinkedRequest]) -> list[Adoption]:
    """A conversation that began from nothing after the lead's tool calls, and whose answer the lead now has."""
    firsts = (index.get(other.conversation) for other in quoted)
    return [
        Adoption(id=first.id, parent=lead.id, think_ns=first.start_ns - lead.done_ns)
        for first in firsts
        if first and not first.parents and first.id > lead.id and first.start_ns >= lead.done_ns
    ]


def last_by_name(index: RequestIndex, request: LinkedRequest, call: SplitCall) -> list[LinkedRequest]:
    """Where content shows no parent: the request that ended last in the same agent, its lead, the session or trace."""
    if request.named_session:
        agents = dict.fromkeys([request.agent, call.parent_agent, 0])
        names = {key("agent", request.named_session, agent): agent != request.agent for agent in agents}
    else:
        names = {key("trace", call.trace): False} if call.trace else {}
    for name, is_lead in names.items():
        # A lead's tool call can start a sub-agent before the reply has ended.
        found = [
            other
            for other in index.before(request, name)
            if other.done_ns <= request.start_ns
            or (is_lead and other.reply.tool_calls and other.output_ns <= request.start_ns)
        ]
        if found:
            return [max(found, key=lambda other: (other.done_ns, other.id))]
    return []
