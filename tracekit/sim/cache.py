"""The engine's prefix cache: a tree of runs of tokens, so that a long prompt costs no more to handle than a short one.

Two requests with a system prompt of 100 tokens and questions of 20 and 30 make three runs:

    root - [0, 100) -+- [100, 120)
                     +- [100, 130)

A running request holds the runs on its path. A run that nobody holds is idle, and stays until its room is needed.
"""

from collections import OrderedDict

from tracekit.content.prefix import Prefix


class TokenRun:
    """The tokens from `start` to `end` of `prefix`."""

    __slots__ = ("children", "end", "holders", "key", "parent", "prefix", "start")

    def __init__(self, parent: "TokenRun | None", prefix: Prefix, start: int, end: int) -> None:
        self.prefix, self.start, self.end = prefix, start, end
        self.children: dict[int, TokenRun] = {}  # by `key`
        self.holders = 0
        self.parent = parent or self
        self.key = 0
        if parent:
            self.hang_from(parent)

    def hang_from(self, parent: "TokenRun") -> None:
        self.parent, self.start = parent, parent.end
        self.key = self.prefix.key_at(self.start)
        parent.children[self.key] = self


class PrefixCache:
    def __init__(self) -> None:
        self.root = TokenRun(None, Prefix(), 0, 0)
        self.held_tokens = self.idle_tokens = 0
        # Least recently used first. A run is let go no earlier than its children, so the first has none.
        self._idle: OrderedDict[TokenRun, None] = OrderedDict()

    def find(self, prefix: Prefix, most: int) -> tuple[int, int]:
        """How many of its first `most` tokens are here, and how many of those are held already."""
        run, found, held = self.root, 0, 0
        while found == run.end and found < most and (child := run.children.get(prefix.key_at(found))):
            run, found = child, min(prefix.shared_tokens(child.prefix, found), child.end, most)
            if run.holders:
                held = found
        return found, held

    def hold(self, run: TokenRun, prefix: Prefix, end: int) -> TokenRun:
        """Go on from a run that is held to token `end`, adding what is missing. Gives the last run."""
        while run.end < end:
            child = run.children.get(prefix.key_at(run.end))
            if child is None:
                child = TokenRun(run, prefix, run.end, end)
                self.held_tokens += end - run.end
            else:
                shared = min(prefix.shared_tokens(child.prefix, run.end), end)
                if shared < child.end:
                    child = self._split(child, shared)
                if not child.holders:
                    self._idle.pop(child, None)
                    self.idle_tokens -= child.end - child.start
                    self.held_tokens += child.end - child.start
            child.holders += 1
            run = child
        return run

    def release(self, run: TokenRun, computed: int) -> None:
        """Let go of the path that ends in this run. Only its first `computed` tokens are worth keeping."""
        below = None  # the run before this one, if it has just become idle
        while run is not self.root:
            run.holders -= 1
            if not run.holders:
                self.held_tokens -= run.end - run.start
                self.idle_tokens += run.end - run.start
                if below and len(run.children) == 1:
                    below.hang_from(run.parent)  # as one run, or a conversation's path would grow with each turn
                else:
                    self._idle[run] = None
                    below = run
                    if run.end > computed and not run.children and self._shorten(run, run.end - computed):
                        below = None
            run = run.parent

    def evict(self, room: int) -> None:
        """Keep at most so many idle tokens. A conversation loses its end first, which is useless without its start."""
        while self._idle and self.idle_tokens > room:
            self._shorten(next(iter(self._idle)), self.idle_tokens - room)

    def _split(self, run: TokenRun, at: int) -> TokenRun:
        """Gives the first part. The second keeps the run's place among the idle."""
        head = TokenRun(run.parent, run.prefix, run.start, at)
        head.holders = run.holders
        run.hang_from(head)
        return head

    def _shorten(self, run: TokenRun, tokens: int) -> bool:
        """Drop up to so many tokens from the end of an idle run. Tells whether it is gone."""
        tokens = min(tokens, run.end - run.start)
        run.end -= tokens
        self.idle_tokens -= tokens
        if run.end > run.start:
            return False
        del self._idle[run], run.parent.children[run.key]
        return True
