"""Made-up traffic whose true conversations are known, sent back in the ways that real apps send it."""

import json
import random
from dataclasses import dataclass, field

from tracekit.link.linker import Call

SECOND = 10**9
SYSTEM = {"role": "system", "content": "You are the support agent of a shop. Be brief, be kind, and use the tools."}
GREETING = "Hello! How can I help you today?"
STOCK = [("thanks", "You're welcome!"), ("yes", "Done."), ("go on", "I am sorry, but I cannot help with that request.")]


@dataclass
class TrueCall:
    person: int
    exchange: Call
    parents: list["TrueCall"] = field(default_factory=list)
    kind: str = "turn"  # or fan-out, join
    twin: bool = False  # its prompt and reply are those of other people too


class Population:
    def __init__(self, seed):
        self.random, self.calls = random.Random(seed), []

    def words(self, count):
        return " ".join(f"w{self.random.randrange(5000)}ord" for _ in range(count))

    def call(self, person, messages, reply, parents, kind="turn", twin=False):
        after = max((parent.exchange.end_ns for parent in parents), default=self.random.randrange(60 * SECOND))
        start = after + self.random.randrange(1, 20 * SECOND)
        end = start + self.random.randrange(1, 5 * SECOND)
        exchange = Call(body={"messages": messages}, reply=[reply], start_ns=start, end_ns=end)
        self.calls.append(TrueCall(person, exchange, parents, kind, twin))
        return self.calls[-1]

    def tool_call(self, *arguments):
        calls = [
            {"id": f"call_{self.random.getrandbits(64):x}", "type": "function"}
            | {"function": {"name": "look", "arguments": json.dumps(each)}}
            for each in arguments
        ]
        return {"role": "assistant", "content": None, "tool_calls": calls}

    def sent_back(self, reply, style):
        if calls := reply.get("tool_calls"):
            again = [json.dumps(json.loads(c["function"]["arguments"]), indent=style, sort_keys=True) for c in calls]
            calls = [
                {**call, "index": 0, "function": {"name": "look", "arguments": text, "parsed_arguments": None}}
                for call, text in zip(calls, again, strict=True)
            ]
            return {"role": "assistant", "content": "", "tool_calls": calls, "refusal": None}
        text = reply["content"]
        return {"role": "assistant", "content": [text, text.strip(), [{"type": "text", "text": text}]][style]}

    def chat(self, person, windows):
        pick = self.random
        style, window = pick.randrange(3), pick.choice(windows)
        opener = pick.choice(["hi", "hi", self.words(8), self.words(8), self.words(30)])
        history, last = [{"role": "user", "content": opener}], None
        answer = GREETING if opener == "hi" and pick.random() < 0.5 else None
        for turn in range(pick.randint(1, 12)):
            prompt, parents = [SYSTEM, *history[-window if window else 0 :]], [last] if last else []
            after = parents
            if turn and not answer and pick.random() < 0.1:  # an answer that the user will have regenerated
                after = [self.call(person, prompt, {"role": "assistant", "content": self.words(12)}, parents)]
            reply = {"role": "assistant", "content": answer or f" {self.words(pick.randint(1, 30))}\n"}
            if not answer and pick.random() < 0.3:
                reply = self.tool_call({"query": self.words(2), "limit": 5})
            last = self.call(person, prompt, reply | {"reasoning_content": "hm"}, after, twin=answer == GREETING)
            last.parents = parents
            history.append(self.sent_back(reply, style))
            if calls := reply.get("tool_calls"):
                history.append({"role": "tool", "tool_call_id": calls[0]["id"], "content": "found nothing"})
                answer = None
            else:
                question, answer = pick.choice(STOCK) if turn and pick.random() < 0.15 else (self.words(6), None)
                history.append({"role": "user", "content": question})

    def agent(self, person):
        """A lead hands tasks to sub-agents and goes on with their answers. Some get the task in other words."""
        prompt = [SYSTEM, {"role": "user", "content": self.words(10)}]
        tasks = [self.words(12) for _ in range(self.random.randint(1, 4))]
        handing = self.tool_call(*({"task": task} for task in tasks))
        lead, verbatim = self.call(person, prompt, handing, []), self.random.random() < 0.7
        results, ends = [], []
        for task, call in zip(tasks, handing["tool_calls"], strict=True):
            own = [{"role": "user", "content": f"Your task:\n{task if verbatim else self.words(12)}\nReport back."}]
            looking = self.tool_call({"query": self.words(2)})
            first = self.call(person, own, looking, [lead], "fan-out")
            answer = self.words(self.random.choice([1, 20]) if verbatim else 20)
            own = [*own, looking, {"role": "tool", "content": "data"}]
            ends.append(self.call(person, own, {"role": "assistant", "content": answer}, [first]))
            results.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps({"result": answer})})
        ending = {"role": "assistant", "content": self.words(10)}
        self.call(person, [*prompt, handing, *results], ending, [lead, *ends], "join")


def score(calls, trace):
    """The share of each kind of edge that was found, the edges that are wrong, and the sessions with strangers."""
    calls = sorted(calls, key=lambda call: call.exchange.start_ns)
    found, wrong, people = {}, 0, {}
    for call, parents, session in zip(calls, trace["parents"].to_list(), trace["session"], strict=True):
        # Nothing tells two identical openings apart, so either is the right parent.
        got, true = (
            {"twin" if p.twin else id(p) for p in each} for each in ([calls[i] for i in parents], call.parents)
        )
        found.setdefault(call.kind, []).extend(parent in got for parent in true)
        wrong += len(got - true)
        people.setdefault(session, set()).add("twin" if call.twin else call.person)
    mixed = sum(len(each - {"twin"}) > 1 for each in people.values())
    return {kind: sum(edges) / len(edges) for kind, edges in found.items()}, wrong, mixed
