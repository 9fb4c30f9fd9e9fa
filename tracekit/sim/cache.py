"""The engine's prefix cache: a tree of runs of tokens, so that a long prompt costs no more to handle than a short one.

Two requests with a system prompt of 96 tokens and questions of 16 and 32 make three runs:

    root - [0, 96) -+- [96, 112)
                    +- [96, 128)

Runs begin and end at the engine's blocks, and each is found by the key at the end of its first block.
A running request holds the runs on its path. A run that nobody holds is idle, and stays until its room is needed.
"""

from collections import OrderedDict

from tracekit.content.prefix import CachedPrefix


class TokenRun:
    """The tokens from `start` to `end` of `prefix`."""

    __slots__ = ("children", "end", "holders", "key", "parent", "prefix", "start")

    def __init__(self, prefix: CachedPrefix, end: int) -> None:
        self.prefix, self.start, self.end = prefix, 0, end
        self.children: dict[int, TokenRun] = {}  # by `key`
        self.holders = self.key = 0
        self.parent = self


class PrefixCache:
    """The lengths that it is given are whole blocks."""

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self.root = TokenRun(CachedPrefix(), 0)
        self.held_tokens = self.idle_tokens = 0
        # Least recently used first. A run is let go no earlier than its children, so the first has none.
        self._idle: OrderedDict[TokenRun, None] = OrderedDict()

    def find(self, prefix: CachedPrefix, most: int) -> tuple[int, int]:
        """How many of its first `most` tokens are here, and how many of those are held already."""
        run, found, held = self.root, 0, 0
        while found == run.end and found < most and (child := self._child(run, prefix)):
            run, found = child, min(self._shared(child, prefix), child.end, most)
            if run.holders:
                held = found
        return found, held

    def hold(self, run: TokenRun, prefix: CachedPrefix, end: int) -> TokenRun:
        """Go on from a run that is held to token `end`, adding what is missing. Gives the last run."""
        while run.end < end:
            child = self._child(run, prefix)
            if child is None:
                child = TokenRun(prefix, end)
                self._hang(child, run)
                self.held_tokens += end - run.end
            else:
                shared = min(self._shared(child, prefix), end)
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
                    self._hang(below, run.parent)  # as one run, or a conversation's path would grow with each turn
                else:
                    self._idle[run] = None
                    below = run
                    if run.end > computed and not run.children and self._shorten(run, run.end - computed):
                        below = None
            run = run.parent

    def evict(self, room: int) -> None:
        """Keep at most so many idle tokens. A conversation loses its end first, which is useless without its start."""
        while self._idle and self.idle_tokens > room:
            blocks = -(-(self.idle_tokens - room) // self._block_tokens)
            self._shorten(next(iter(self._idle)), blocks * self._block_tokens)

    def _child(self, run: TokenRun, prefix: CachedPrefix) -> TokenRun | None:
        return run.children.get(prefix.key_at(run.end + self._block_tokens - 1))

    def _hang(self, run: TokenRun, parent: TokenRun) -> None:
        run.parent, run.start = parent, parent.end
        run.key = run.prefix.key_at(run.start + self._block_tokens - 1)
        parent.children[run.key] = run

    def _shared(self, run: TokenRun, prefix: CachedPrefix) -> int:
        """Where the prompt parts from a run whose first block it has."""
        tokens = prefix.shared_tokens(run.prefix, run.start + self._block_tokens - 1)
        return tokens - tokens % self._block_tokens

    def _split(self, run: TokenRun, at: int) -> TokenRun:
        """Gives the first part. The second keeps the run's place among the idle."""
        head = TokenRun(run.prefix, at)
        head.holders = run.holders
        self._hang(head, run.parent)
        self._hang(run, head)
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
