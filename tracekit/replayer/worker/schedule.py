"""Says what is due. It has no I/O and no clock: it is told the time, and what ended."""

import itertools
from collections import deque
from collections.abc import Iterator
from heapq import heappop, heappush

from tracekit.common.units import SECOND
from tracekit.content.prefix import CachedPrefix
from tracekit.content.render import Link, LiveReply
from tracekit.replayer.plan import Load, Row
from tracekit.trace.schema import NOT_REPLAYED

NEVER = 1 << 62
_READ_AHEAD_NS = 2 * SECOND
_SPARE_FAMILIES = 64


class Family:
    """Rows that wait for or continue one another. They are forgotten together, when the last one ends."""

    __slots__ = ("children", "end_ns", "shift_ns", "tasks", "unended")

    def __init__(self, size: int, shift_ns: int | None) -> None:
        self.tasks: dict[int, Task] = {}
        self.children: dict[int, list[Task]] = {}  # by the parent that they still wait for
        self.unended = size
        self.shift_ns = shift_ns  # from the trace's time to the run's; None until it has a slot
        self.end_ns = 0


class Task:
    __slots__ = (
        *("blocked", "due_ns", "end_ns", "failed", "family", "parents_end_ns", "released_ns", "row", "turn"),
        *("holds_slot", "link", "live_reply", "message_ends", "prefix", "rendered", "response_id", "server"),
    )

    def __init__(self, row: Row, family: Family) -> None:
        self.row, self.family = row, family
        self.turn = 1
        self.blocked = 0  # parents that have not ended
        self.parents_end_ns: int | None = None
        self.failed = False  # it did, or under --on-failure skip an ancestor did
        self.due_ns = 0
        self.released_ns: int | None = None
        self.end_ns: int | None = None
        self.holds_slot = False
        self.server: int | None = None  # once it is sent
        # What later turns build on.
        self.prefix: CachedPrefix | None = None
        self.message_ends: list[int] = []  # in blocks of `prefix`
        self.rendered = False
        self.link: Link | None = None
        self.live_reply: LiveReply | None = None
        self.response_id: str | None = None


class Schedule:
    def __init__(self, load: Load) -> None:
        self.load = load
        self.in_flight = 0
        self.skipped: list[tuple[Task, str]] = []  # with the reason; for the caller to log and clear
        self.all_added = False
        self._deadline_ns = load.duration_ns or NEVER
        self._families: dict[int, Family] = {}
        self._read_to_ns = 0
        self._order = itertools.count()
        self._timed: list[tuple[int, int, Task]] = []
        self._unannounced: list[tuple[int, int, Task]] = []
        # A free slot is the time at which it was freed, so the client's own delay is never taken for gate wait.
        self._session_slots = deque([0] * (load.concurrency or 0))
        self._prefill_slots = deque([0] * (load.prefill_concurrency or 0))
        self._waiting_families: deque[Family] = deque()
        self._gated: deque[Task] = deque()

    def add(self, row: Row) -> None:
        """Rows come in order of `earliest_ns` or, with a concurrency, family by family."""
        load = self.load
        if (family := self._families.get(row.family)) is None:
            family = self._families[row.family] = Family(row.family_size, None if load.concurrency else 0)
            if load.concurrency:
                self._waiting_families.append(family)
        task = family.tasks[row.id] = Task(row, family)
        self._read_to_ns = self._scaled(row.earliest_ns if load.closed else row.arrival_ns)
        for parent_id in set(row.parents):
            parent = family.tasks.get(parent_id)
            if parent:
                task.turn = max(task.turn, parent.turn + 1)
            if parent and parent.end_ns is not None:
                self._inherit(task, parent)
            elif load.closed:
                task.blocked += 1
                family.children.setdefault(parent_id, []).append(task)
        if family.shift_ns is None:
            self._settle([])
        elif not task.blocked:
            self._settle([task])

    def wants_rows(self, now_ns: int) -> bool:
        if self._needs_no_more_rows(now_ns):
            return False
        if self.load.concurrency:
            return len(self._waiting_families) < self.load.concurrency + _SPARE_FAMILIES
        return self._read_to_ns <= now_ns + _READ_AHEAD_NS

    @property
    def rows_wanted_ns(self) -> int:
        """Until when it can do without more rows and a look at `finished`, if no request ends."""
        if self.all_added:
            return NEVER
        return min(self._read_to_ns, self._deadline_ns) if self.load.has_schedule else self._deadline_ns

    @property
    def next_due_ns(self) -> int:
        if self._gated and self._prefill_slots:
            return 0
        return self._timed[0][0] if self._timed else NEVER

    @property
    def timed_rows(self) -> list[Row]:
        """Those that wait only for their time, which comes in the next few seconds."""
        return [task.row for _, _, task in self._timed]

    def coming(self, until_ns: int) -> Task | None:
        """The next task that is due by then and has not been announced, so that it can be made ready."""
        while self._unannounced and self._unannounced[0][0] <= until_ns:
            task = heappop(self._unannounced)[2]
            if task.released_ns is None and task.end_ns is None and len(self._gated) < _SPARE_FAMILIES:
                return task
        return None

    def due(self, now_ns: int) -> Iterator[Task]:
        """The tasks to send now. Each must be reported to `ended`, once."""
        timed, gated, has_gate = self._timed, self._gated, self.load.prefill_concurrency
        while timed and timed[0][0] <= now_ns:
            task = heappop(timed)[2]
            if has_gate:
                gated.append(task)
            else:
                yield self._release(task, task.due_ns)
        while gated and self._prefill_slots and self._prefill_slots[0] < self._deadline_ns:
            task = gated.popleft()
            task.holds_slot = True
            yield self._release(task, max(task.due_ns, self._prefill_slots.popleft()))
        if gated and now_ns >= self._deadline_ns:
            self._skip_gated(now_ns)

    def prefilled(self, task: Task, at_ns: int) -> None:
        if task.holds_slot:
            task.holds_slot = False
            self._prefill_slots.append(at_ns)

    def ended(self, task: Task, end_ns: int, *, failed: bool) -> None:
        self.in_flight -= 1
        self.prefilled(task, end_ns)
        task.failed = failed
        self._settle(self._end(task, end_ns))

    def stop(self, now_ns: int) -> None:
        """Start nothing more."""
        self._deadline_ns, self.all_added = -NEVER, True
        self._gated += [task for due_ns, _, task in sorted(self._timed) if due_ns <= now_ns]
        self._timed.clear()
        self._unannounced.clear()
        self._skip_gated(now_ns)

    def finished(self, now_ns: int) -> bool:
        return not (self.in_flight or self._timed or self._gated) and self._needs_no_more_rows(now_ns)

    @property
    def left_rows_out(self) -> bool:
        """Once finished, whether the duration kept any row from being sent."""
        return bool(self._families) or not self.all_added

    def planned_ns(self, row: Row) -> int | None:
        return self._scaled(row.arrival_ns) if self.load.has_schedule else None

    def _needs_no_more_rows(self, now_ns: int) -> bool:
        return self.all_added or (self._read_to_ns if self.load.has_schedule else now_ns) >= self._deadline_ns

    def _scaled(self, trace_ns: int) -> int:
        return min(round(trace_ns / self.load.speed), NEVER - 1)

    def _release(self, task: Task, at_ns: int) -> Task:
        task.released_ns = at_ns
        self.in_flight += 1
        return task

    def _skip_gated(self, now_ns: int) -> None:
        while self._gated:
            self._gated[0].end_ns = now_ns
            self.skipped.append((self._gated.popleft(), "run_ended"))

    def _inherit(self, task: Task, parent: Task) -> None:
        task.turn = max(task.turn, parent.turn + 1)
        if self.load.closed:
            task.parents_end_ns = max(task.parents_end_ns or 0, parent.end_ns or 0)
            task.failed |= parent.failed and self.load.skip_after_failure

    def _settle(self, unblocked: list[Task]) -> None:
        """Give times to tasks that wait for nothing more. Those that are never sent end at once, and free others."""
        while unblocked or (self._waiting_families and self._session_slots):
            if not unblocked:
                unblocked = self._admit(self._waiting_families.popleft(), self._session_slots.popleft())
                continue
            task = unblocked.pop()
            row, after_ns = task.row, task.parents_end_ns
            if after_ns is not None and row.think_ns is not None:
                task.due_ns = after_ns + self._scaled(row.think_ns)
            else:
                task.due_ns = max(after_ns or 0, self._scaled(row.arrival_ns) + (task.family.shift_ns or 0))
            if task.due_ns >= self._deadline_ns:
                continue
            if task.failed:
                task.due_ns = after_ns or 0
                if row.status not in NOT_REPLAYED:
                    self.skipped.append((task, "parent_failed"))
            if task.failed or row.status in NOT_REPLAYED:
                unblocked += self._end(task, task.due_ns)
            else:
                entry = (task.due_ns, next(self._order), task)
                heappush(self._timed, entry)
                heappush(self._unannounced, entry)

    def _admit(self, family: Family, at_ns: int) -> list[Task]:
        tasks = list(family.tasks.values())
        family.shift_ns = at_ns - self._scaled(tasks[0].row.earliest_ns)
        return [task for task in reversed(tasks) if not task.blocked]

    def _end(self, task: Task, end_ns: int) -> list[Task]:
        """Returns the children that waited for nothing else."""
        task.end_ns, family, unblocked = end_ns, task.family, []
        for child in reversed(family.children.pop(task.row.id, ())):
            self._inherit(child, task)
            child.blocked -= 1
            if not child.blocked:
                unblocked.append(child)
        family.unended -= 1
        family.end_ns = max(family.end_ns, end_ns)
        if not family.unended:
            family.tasks.clear()  # the collector is off, so the cycle is broken by hand
            del self._families[task.row.family]
            if self.load.concurrency:
                self._session_slots.append(family.end_ns)
        return unblocked
