"""Makes a trace: from live traffic through a proxy, or from a synthetic workload."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath
from tracekit.common.terminal import notice
from tracekit.common.units import Factor, Time
from tracekit.jobs.record_traffic import record_traffic, size_of
from tracekit.trace.write import claim_trace, write_trace


def record(
    output: StrPath = "trace.parquet",
    *,
    workload: str | Path | None = None,
    sessions: int | None = None,
    seed: int | None = None,
    rate: float | None = None,
    turns: str | int | None = None,
    input_tokens: str | int | None = None,
    output_tokens: str | int | None = None,
    duration: Time | None = None,
    upstream: str | None = None,
    command: Sequence[str] = (),
    port: int | None = None,
    host: str | None = None,
    max_requests: int | None = None,
    sample: Factor | None = None,
    session_header: str | None = None,
    add_usage: bool = False,
    no_text: bool = False,
    force: bool = False,
) -> Path:
    """Record the traffic to `upstream`, or without one write a synthetic `workload`.

    A recording lasts until `command` ends, `duration` or `max_requests` is reached, or it is interrupted. The trace
    is written before KeyboardInterrupt goes on.
    """
    synthetic: dict[str, Any] = {"workload": workload, "sessions": sessions, "seed": seed, "rate": rate, "turns": turns}
    synthetic |= {"input_tokens": input_tokens, "output_tokens": output_tokens}
    live: dict[str, Any] = {"command": command or None, "port": port, "host": host, "max_requests": max_requests}
    live |= {"sample": sample, "session_header": session_header}
    live |= {"add_usage": add_usage or None, "no_text": no_text or None}
    own, other = (synthetic, live) if upstream is None else (live, synthetic)
    if wrong := next((name for name, value in other.items() if value is not None), None):
        option = "A command after --" if wrong == "command" else f"--{wrong.replace('_', '-')}"
        if upstream is None and wrong == "command":
            raise InputError(f"{option} is for recording live traffic. Add --upstream URL. An output is named with -o.")
        if upstream is None:
            raise InputError(f"{option} is for recording live traffic. Add --upstream URL, or leave it out.")
        raise InputError(f"{option} is for synthetic workloads, and --upstream records live traffic. Give only one.")
    given = {name: value for name, value in own.items() if value is not None}
    with claim_trace(output, force=force, inputs=[workload] if workload and Path(workload).is_file() else []) as path:
        if upstream is None:
            _generate(path, duration=duration, **given)
        else:
            record_traffic(path, upstream, duration, **given)
    return path


def _generate(path: Path, **options: Any) -> None:
    from tracekit.workloads import generate

    rows, origin = generate(**options)
    write_trace(rows, path, origin)
    notice(f"Wrote {path}: {size_of(rows)}, from the synthetic {options.get('workload', 'chat')} workload.")
    if "workload" not in options:
        notice("To record real traffic instead: tracekit record --upstream URL")
