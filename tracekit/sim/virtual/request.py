"""A request in virtual time, and its row in the run."""

from dataclasses import dataclass, field
from typing import Any

from tracekit.replayer.worker.schedule import NEVER, Task
from tracekit.sim.engine import Job

_FAULTS = {
    "hung_up": "hung up where the recorded caller did",
    "interrupted": "the run was stopped",
    "timeout": "no output in time (--timeout)",
    "too_long": "not done in time (--max-time)",
    "context_length": "the prompt does not fit the twin's context or its KV cache",
}
_CANCELLED = ("hung_up", "interrupted")


@dataclass(eq=False, slots=True, kw_only=True)
class VirtualRequest(Job):
    task: Task
    sent_ns: int | None
    first_token_ns: int | None = None
    end_ns: int = NEVER
    fault: str | None = None
    has_arrived: bool = False
    prefill_ends: list[tuple[int, int, int]] = field(default_factory=list)  # seq, time and decode step of each

    @property
    def status(self) -> str:
        return "ok" if self.fault is None else "cancelled" if self.fault in _CANCELLED else "failed"

    def columns(self) -> dict[str, Any]:
        has_output = self.generated > 0
        is_counted = has_output or self.fault is None
        return {
            "status": self.status,
            "error_kind": self.fault,
            "error": _FAULTS.get(self.fault or ""),
            "http_status": 400 if self.fault == "context_length" else 200,
            "finish_reason": None if self.fault else "length",
            "sent_ns": self.sent_ns,
            "upload_end_ns": self.sent_ns,
            "first_token_ns": self.first_token_ns,
            "first_answer_ns": self.first_token_ns,
            "last_token_ns": self.end_ns if has_output else None,
            "end_ns": self.end_ns,
            "input_tokens": self.prompt_tokens if is_counted else None,
            "output_tokens": self.generated if is_counted else None,
            "cached_tokens": self.cached_tokens if has_output else None,
            "asked_output_tokens": None if self.fault == "hung_up" else self.task.row.output_tokens or None,
            "hidden_tokens": 0,
            "first_chunk_tokens": 1,
            "choices": 1,
            "tokens_source": "server" if is_counted else None,
            "output_chunks": self.generated,
            "merged_chunks": 0,
            "flagged": False,
        }
